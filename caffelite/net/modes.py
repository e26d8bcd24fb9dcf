"""Until 2015, pycaffe set the device and the phase through a net. Many scripts still do."""

from caffelite import device
from caffelite.errors import DefinitionError
from caffelite.layers import TEST, TRAIN
from caffelite.net.structure import Structure


class Modes(Structure):
    """The device is the process's, as it was then. The phase is now fixed, so its setters only check it."""

    set_mode_cpu = staticmethod(device.set_mode_cpu)
    set_mode_gpu = staticmethod(device.set_mode_gpu)
    set_device = staticmethod(device.set_device)

    def set_phase_test(self) -> None:
        self._check_phase(TEST, "TEST")

    def set_phase_train(self) -> None:
        self._check_phase(TRAIN, "TRAIN")

    def _check_phase(self, phase: int, name: str) -> None:
        if self.phase != phase:
            raise DefinitionError(f"A net keeps the phase that it was built in. Pass caffe.{name} to caffe.Net.")


def set_phase_test() -> None:
    """Let nets be built in TEST unless they are given a phase. That is always so."""
