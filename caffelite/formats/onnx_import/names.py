"""Naming layers after the PyTorch modules that their nodes came from."""

import re
from collections import Counter
from collections.abc import Sequence

from onnx import NodeProto

from caffelite.formats.onnx_import.graph import Node

WEIGHTED = "Conv", "ConvTranspose", "Gemm"


def layer_names(nodes: Sequence[Node]) -> dict[Node, str]:
    """A module's only node has the module's name, such as `layer1.0.conv1`. Others add their op: `layer1.0/add`."""
    modules = {node: _module(node) for node in nodes}
    kinds = Counter(module for module, _ in {(module, node.op) for node, module in modules.items()})
    parents = {module[: dot.start()] for module in kinds if module for dot in re.finditer(r"\.", module)}
    names = {}
    for node, module in modules.items():
        if module is None:
            names[node] = node.source.name or node.y.name
        elif module and (node.op in WEIGHTED or (kinds[module] == 1 and module not in parents)):
            names[node] = module
        else:
            names[node] = f"{module}/{node.op.lower()}".removeprefix("/")
    return names


def _module(node: Node) -> str | None:
    """The module's path, which is empty for the outermost one, and None if the node does not tell."""
    if node.op in WEIGHTED and node.inputs[1].name.endswith(".weight"):  # the node may be a folded BatchNorm's
        return node.inputs[1].name.removesuffix(".weight")
    return _recorded_module(node.source)


def _recorded_module(source: NodeProto) -> str | None:
    for entry in source.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":  # ['', 'layer1', 'layer1.0', 'add']
            return str(["", "", *re.findall(r"'([^']*)'", entry.value)][-2])
    if not source.name.startswith("/"):
        return None
    path: list[str] = []
    for scope in source.name.split("/")[1:-1]:  # /layer1/layer1.0/conv1/Conv, where an index repeats its container
        if path and scope.startswith(f"{path[-1]}."):
            path.pop()
        path.append(scope)
    return ".".join(path)


class Namespace:
    """Hands out names that differ."""

    def __init__(self, taken: Sequence[str] = ()) -> None:
        self._counts = Counter(set(taken))

    def fresh(self, wish: str) -> str:
        name = wish
        while self._counts[name]:
            name = f"{wish}_{self._counts[wish]}"
            self._counts[wish] += 1
        self._counts[name] += 1
        return name
