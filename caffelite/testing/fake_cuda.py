"""A fake CUDA device, for testing the GPU back end on a machine that has none.

PyTorch's CPU kernels compute the values, so tests can check those. But a tensor "on" this device keeps CUDA's rules:
it meets no host tensor, it changes streams only after a wait, and its download is garbage until somebody waits for it.
A step of a pass may not make the host wait for the device, unless it is a Callback.

PyTorch's own FakeTensors have no values, and in a build without CUDA they cannot be indexed or copied.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from math import nan
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode

from caffelite.device import using_gpu
from caffelite.engine.gpu import program
from caffelite.ir.ops.callbacks import Callback

DEVICE = torch.device("cuda:100")
"""No real GPU has this number, so nothing that is kept for one is found for this."""

aten = torch.ops.aten
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ATOMIC_ADDS = {aten.embedding_dense_backward, aten.index_add, aten.index_add_, aten.scatter_add, aten.scatter_add_}


class CudaError(AssertionError):
    """On a real GPU this would be an exception, a wrong value or a stall."""


class Stream:
    """Its work is done at once, but counts as done only for those who have waited for it."""

    def __init__(self, device: torch.device = DEVICE) -> None:
        self.queued = 0
        self.awaited: dict[Stream, int] = {}
        """How much of another stream's work comes before whatever this one is given next."""
        self.downloads: list[tuple[int, torch.Tensor, torch.Tensor]] = []
        """For each that is under way: its place in the queue, the host's tensor, and what that will hold."""

    def wait_stream(self, other: "Stream") -> None:
        self.awaited[other] = other.queued

    def finish(self, reason: str, upto: int | None = None) -> None:
        """Make the host wait for the first `upto` pieces of work, or for all. Only the main stream's take long."""
        if self is _main:
            if _thread.in_step:
                raise CudaError(f"a step waits for the device: {reason}")
            _thread.log.append(f"wait: {reason}")
        while self.downloads and (upto is None or self.downloads[0][0] <= upto):
            _, host, values = self.downloads.pop(0)
            host.copy_(values)


class Event:
    def record(self, stream: Stream) -> None:
        self._stream, self._place = stream, stream.queued
        _thread.log.append("record")

    def synchronize(self) -> None:
        self._stream.finish("event", self._place)


@dataclass
class _Origin:
    """What marks a tensor as the device's: the stream that made it, and at which place in its queue."""

    stream: Stream
    place: int
    recorded: set[Stream] = field(default_factory=set)


_main = Stream()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stream = _main
        self.in_step = False
        self.log: list[str] = []


_thread = _Thread()


def _origin(x: object) -> _Origin | None:
    return getattr(x, "fake_cuda_origin", None)


def _tensors(x: object) -> list[torch.Tensor]:
    if isinstance(x, list | tuple):
        return [tensor for item in x for tensor in _tensors(item)]
    return [x] if isinstance(x, torch.Tensor) else []


def _queue(results: Any) -> Any:
    """Count one more piece of work on the current stream, which makes these results."""
    stream = _thread.stream
    stream.queued += 1
    for x in _tensors(results):
        vars(x).setdefault("fake_cuda_origin", _Origin(stream, stream.queued))
    return results


def _check_operand(x: torch.Tensor, name: str) -> None:
    origin, stream = _origin(x), _thread.stream
    if origin is None:
        raise CudaError(f"{name} has a host tensor among the device's")
    if origin.stream is not stream and stream.awaited.get(origin.stream, 0) < origin.place:
        raise CudaError(f"{name} reads a tensor of another stream without waiting for that")
    if origin.stream is not stream and stream not in origin.recorded:
        raise CudaError(f"{name} reads a tensor of another stream without record_stream")


def _transfer(x: torch.Tensor, *arguments: Any, copy: bool = False, **options: Any) -> Any:
    """`Tensor.to`."""
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
    stream, from_device = _thread.stream, _origin(x) is not None
    to_device = from_device if device is None else device.type == "cuda"
    y = x.to(dtype or x.dtype, copy=copy or from_device != to_device)
    if from_device and y is not x:
        _check_operand(x, "to")
    if to_device and not from_device:
        _thread.log.append("upload")
        if not (non_blocking and hasattr(x, "fake_cuda_pinned")):
            stream.finish("upload")
    if from_device and not to_device:
        _thread.log.append("download")
        _queue(())
        stream.downloads.append((stream.queued, y, y.clone()))
        y.fill_(nan if y.is_floating_point() else 1)
        if not non_blocking:
            stream.finish("download")
    return _queue(y) if to_device else y


class _Calls(TorchFunctionMode):  # type: ignore[misc]
    """Sees PyTorch's functions as they are called from Python, before a device is looked at."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options, name = dict(kwargs or {}), getattr(function, "__name__", "")
        operands = _tensors([args, *options.values()])
        on_device = any(map(_origin, operands))
        match name:
            case "to":
                return _transfer(*args, **options)
            case "cpu":
                return _transfer(*args, "cpu")
            case "pin_memory":
                pinned = args[0].clone()
                pinned.fake_cuda_pinned = True
                return pinned
            case "__get__" if on_device and function.__self__ is torch.Tensor.device:
                return DEVICE
            case "numpy" | "__array__" if on_device:
                raise CudaError("NumPy cannot read a device's tensor")
            case "tolist" if on_device:
                _thread.stream.finish(name)
            case "copy_" if on_device and not all(map(_origin, operands)):
                _thread.stream.finish("upload" if _origin(args[0]) else "download")
                return function(*args, **options)
        if torch.device(options.get("device") or "cpu").type == "cuda":
            on_device, options["device"] = True, "cpu"
            if name in ("tensor", "as_tensor", "asarray"):
                _thread.stream.finish("upload")
        if not on_device:
            return function(*args, **options)
        for x in operands:
            _check_operand(x, name)
        if name in ("__get__", "numel", "is_contiguous"):  # these launch nothing, and are frequent
            return _queue(function(*args, **options))
        with _Kernels():
            return _queue(function(*args, **options))


class _Kernels(TorchDispatchMode):  # type: ignore[misc]
    """Sees the kernels that one call comes to. A tensor that is taken for a number, for one, is read here."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which saves the seconds that importing it takes

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel = function.overloadpacket
        if not _NEEDS_VALUES.isdisjoint(function.tags):
            _thread.stream.finish(kernel.__name__)
        if kernel in _ATOMIC_ADDS and not torch.are_deterministic_algorithms_enabled():
            raise CudaError(f"{kernel.__name__} adds in any order")
        if kernel is aten.avg_pool2d_backward and any(args[4]):
            raise CudaError("avg_pool2d_backward forgets the pad of a tensor that lies channels last")
        if not function.is_view:
            _thread.log.append(kernel.__name__)
        return function(*args, **kwargs or {})


@contextmanager
def _with(**state: Any) -> Iterator[None]:
    before = {name: getattr(_thread, name) for name in state}
    vars(_thread).update(state)
    try:
        yield
    finally:
        vars(_thread).update(before)


def _step(function: Callable[..., Any], *, may_wait: bool = False) -> Callable[..., Any]:
    """A mode belongs to one thread, and a pass may run on any."""

    def checked(*arguments: Any, **options: Any) -> Any:
        with _with(in_step=not may_wait):
            if any(isinstance(mode, _Calls) for mode in _get_current_function_mode_stack()):
                return function(*arguments, **options)
            with _Calls():
                return function(*arguments, **options)

    return checked


@contextmanager
def fake_cuda() -> Iterator[list[str]]:
    """Run this thread's passes on the fake device. The list gains its kernels, transfers, events and waits in turn."""
    rule, log = vars(program)["rule"], list[str]()
    with ExitStack() as stack:
        for context in (
            patch.multiple(
                torch.cuda,
                Stream=Stream,
                Event=Event,
                current_stream=lambda device: _thread.stream,
                stream=lambda stream: _with(stream=stream),
                synchronize=lambda device: _main.finish("synchronize"),
            ),
            patch.multiple(
                program,
                rule=lambda op, *rest: _step(rule(op, *rest), may_wait=isinstance(op, Callback)),
                fetch=_step(vars(program)["fetch"]),
            ),
            patch.object(torch.Tensor, "record_stream", lambda x, stream: x.fake_cuda_origin.recorded.add(stream)),
            _with(stream=_main, in_step=False, log=log),
            _Calls(),
            using_gpu(str(DEVICE)),
        ):
            stack.enter_context(context)
        yield log
