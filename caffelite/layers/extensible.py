"""The base of layers whose definition does not tell all of their parameters."""

from collections.abc import Sequence

from caffelite.engine import Blob, Shape
from caffelite.layers.op_layer import OpLayer
from caffelite.proto import StoredBlob


class Extensible(OpLayer):
    """Forks spell different layers alike. This is the one with the fewest blobs, until weights show otherwise."""

    def arranged(self, stored: Sequence[StoredBlob]) -> list[StoredBlob]:
        """A file's blobs in this layer's order and shapes, without any that it ignores. Those of no fork stay."""
        return list(stored)

    def shapes_for(self, offered: Sequence[Shape]) -> list[Shape]:
        """The shapes that its blobs would have if it were given weights of the offered shapes."""
        raise NotImplementedError

    def amend(self, shapes: Sequence[Shape]) -> None:
        """Make the definition spell out the layer that has blobs of these shapes."""
        raise NotImplementedError

    def after_loading(self) -> None:
        """Forget whatever belonged to the weights that a file has just replaced."""

    def extend(self, shapes: Sequence[Shape]) -> None:
        """Become the layer that has blobs of these shapes. The new blobs are zeros."""
        self.amend(shapes)
        self.blobs.extend(map(Blob, shapes[len(self.blobs) :]))
        self.self_sufficient = False
