"""Values on a device, and their way to the host and back. No tensor is written again once it is made."""

from __future__ import annotations

import weakref
from functools import cache
from math import prod
from typing import NamedTuple

import torch

from caffelite.engine.memory import Layout, Memory, Value
from caffelite.ir.tensor import Order, Tensor, channels_last


class Place(NamedTuple):
    """Where a program computes, and in which floats."""

    device: torch.device
    floats: torch.dtype


class Resident(Value):
    """A Value that has no `memory` on the host until somebody asks for that."""

    __slots__ = ("floats", "tensor")

    def __init__(self, tensor: torch.Tensor, floats: torch.dtype, layout: Layout) -> None:
        """The tensor may have any strides and type: `floats` and `layout` are what the host will get."""
        self.tensor, self.floats, self.layout = tensor, floats, layout
        self.size, self.serial = tensor.numel() * floats.itemsize, next(self._serials)
        self.steady = False

    def __getattr__(self, name: str) -> Memory:
        """Python comes here only while the slot is empty, so other Values pay nothing for this."""
        if name != "memory":
            raise AttributeError(name)
        memory = Memory.empty(self.size)
        if self.size:
            _on_host(memory, self.floats, self.layout).view(self.tensor.shape).copy_(self.tensor)
        self.memory = memory
        return memory

    def converted(self, layout: Layout) -> Value:
        if layout is None:
            return Resident(self.tensor, self.floats, None)
        if prod(layout) == self.tensor.numel():
            return Resident(self.tensor.reshape(layout), self.floats, layout)
        return super().converted(layout)


class Arriving:
    """A tensor on its way to the host. Waiting for it does not wait for the work that was queued after it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)  # PyTorch gives it pinned memory
        queues = torch.get_device_module(tensor.device)
        self._arrived = queues.Event()
        self._arrived.record(queues.current_stream(tensor.device))

    def wait(self) -> torch.Tensor:
        self._arrived.synchronize()
        return self._copy


_uploads = weakref.WeakKeyDictionary[Value, torch.Tensor]()


def fetch(value: Value, source: Tensor, place: Place, *, keep: bool) -> torch.Tensor:
    """A source's value on the device. With `keep`, an upload stays there for as long as the value lives.

    Its strides do not depend on where the value has been, since they decide the order of sums. Whatever has four axes
    lies channels last, so that weights, their gradients and their history are never laid out anew.
    """
    tensor = value.tensor if isinstance(value, Resident) else _uploads.get(value)
    if tensor is None:
        tensor = upload(_on_host(value.memory, place.floats, value.layout), place.device, pinned=not source.learned)
        if keep:
            _uploads[value] = tensor
    if tensor.shape != source.shape:
        tensor = tensor.reshape(-1)[: source.count].view(source.shape)
    return laid_out(tensor.to(*place), channels_last(4) if source.ndim == 4 else source.order)


def upload(host: torch.Tensor, device: torch.device, *, pinned: bool = False) -> torch.Tensor:
    """A copy, made on a stream of its own. So a batch travels while the device is still at the last one's gradients.

    A plain copy would make the host wait for all of that work. If it goes through `pinned` memory, the host does not
    even wait for the transfer. PyTorch keeps such memory for good, so it is only for what comes in every pass.
    """
    if device.type != "cuda":
        return host.to(device, copy=True)
    main, aside = torch.cuda.current_stream(device), _upload_stream(device)
    with torch.cuda.stream(aside):
        tensor = (host.pin_memory() if pinned else host).to(device, non_blocking=True)
    main.wait_stream(aside)
    tensor.record_stream(main)  # or a later upload could get its memory while the main stream still reads it
    return tensor


@cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def laid_out(x: torch.Tensor, order: Order) -> torch.Tensor:
    if x.permute(order).is_contiguous():
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _on_host(memory: Memory, floats: torch.dtype, layout: Layout) -> torch.Tensor:
    """A view of the memory: flat, or in the shape of its layout."""
    flat = torch.from_numpy(memory.array.view(f"f{floats.itemsize}"))
    if layout is None:
        return flat
    return flat[: prod(layout)].view([layout[axis] for axis in channels_last(len(layout))]).movedim(-1, 1)
