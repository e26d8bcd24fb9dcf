"""The processors as the back ends see them."""

from caffelite.device import gpu_numbered, gpus
from caffelite.jit.target import current_target, thread_count


def describe_cpu() -> dict[str, str | int]:
    target = current_target()
    return {
        "Device": "CPU",
        "Name": target.cpu,
        "Platform": target.triple,
        "Vector bits": target.bits,
        "Vector registers": target.registers,
        "Threads": thread_count(),
    }


def describe_gpu(number: int) -> dict[str, str | int]:
    """Under Caffe's names, as far as PyTorch tells."""
    name = gpu_numbered(number, gpus())
    if name == "cpu":
        return {"Device id": number, "Name": "PyTorch's CPU device"}
    import torch

    gpu = torch.cuda.get_device_properties(name)
    return {
        "Device id": number,
        "Major revision number": gpu.major,
        "Minor revision number": gpu.minor,
        "Name": gpu.name,
        "Total global memory": gpu.total_memory,
        "Warp size": gpu.warp_size,
        "Number of multiprocessors": gpu.multi_processor_count,
    }
