"""The function being traced, as LLVM assembly. Values and control flow write to it; kernels never see it."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from caffelite.jit.target import Target


class Function:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._locals: list[str] = []
        self._body: list[str] = []
        self._declarations: dict[str, str] = {}
        self._numbers = itertools.count()
        self._known: ChainMap[str, str] = ChainMap()

    def do(self, statement: str) -> None:
        self._body.append(statement)

    def fetch(self, instruction: str) -> str:
        """Emit an instruction whose result depends on when it runs, and return the result's name."""
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {instruction}")
        return name

    def compute(self, instruction: str) -> str:
        """Emit a pure instruction, unless its result is at hand already."""
        if instruction not in self._known:
            self._known[instruction] = self.fetch(instruction)
        return self._known[instruction]

    def intrinsic(self, name: str, result: str, *arguments: object) -> str:
        """The instruction that calls `llvm.<name>`. Each argument prints as its type, a space and its value."""
        types = [text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in map(str, arguments)]
        self._declarations[name] = f"declare {result} @llvm.{name}({', '.join(types)})"
        return f"call {result} @llvm.{name}({', '.join(map(str, arguments))})"

    def local(self, type: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._locals.append(f"{name} = alloca {type}")
        return name

    def label(self) -> str:
        return f"block{next(self._numbers)}"

    def enter(self, label: str) -> None:
        """Fall through into a new block."""
        self.do(f"br label %{label}\n{label}:")

    def branch(self, condition: object, otherwise: str) -> None:
        """Go on if the condition holds, and else jump."""
        onward = self.label()
        self.do(f"br {condition}, label %{onward}, label %{otherwise}\n{onward}:")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Code that may be skipped, whose results must therefore not be reused after it."""
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    def assembly(self, name: str, parameters: Sequence[str]) -> str:
        width = f'"min-legal-vector-width"="{self.target.bits}" "prefer-vector-width"="{self.target.bits}"'
        head = f"define void @{name}({', '.join(parameters)}) nounwind {width} {{"
        return "\n".join([head, *self._locals, *self._body, "ret void", "}", *self._declarations.values(), "!0 = !{}"])


_current: ContextVar[Function] = ContextVar("function")
code = _current.get


def trace(name: str, parameters: Sequence[str], body: Callable[[], None], target: Target) -> str:
    """The assembly of a function that does what `body` does to traced values."""
    token = _current.set(Function(target))
    try:
        body()
        return code().assembly(name, parameters)
    finally:
        _current.reset(token)
