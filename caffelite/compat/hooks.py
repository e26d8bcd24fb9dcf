"""Acting on a module when the program imports it, and no sooner."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


class AfterImport:
    """A finder for `sys.meta_path` that calls each named module's action once, at once if it is imported already."""

    def __init__(self, actions: Mapping[str, Action]) -> None:
        self._pending = {name: action for name, action in actions.items() if not sys.modules.get(name)}
        for name in actions.keys() - self._pending.keys():
            actions[name](sys.modules[name])

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._pending:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._pending)  # type: ignore[assignment]
        return spec


class _Loader:
    """Another loader, except that the module's action follows it."""

    def __init__(self, loader: Any, pending: dict[str, Action]) -> None:
        self._loader = loader
        self._pending = pending

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        action = self._pending.pop(name, None)  # first, because cv2 imports its compiled part under the same name
        if action is None:  # the module was imported between the finding and the use of this loader
            self._loader.exec_module(module)
            return
        try:
            self._loader.exec_module(module)
        except BaseException:
            self._pending[name] = action
            raise
        action(sys.modules[name])
