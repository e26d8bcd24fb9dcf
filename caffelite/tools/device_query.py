"""The processor as the kernels see it."""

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
