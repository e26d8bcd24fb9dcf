"""Caffe as a pure-Python package. `import caffelite as caffe` and go on as before.

Names load on first use, so that a program which only reads a database does not pay for the engine.
"""

import importlib
from typing import TYPE_CHECKING, Any

from caffelite import provenance as _provenance
from caffelite._version import __version__ as __version__
from caffelite.garbage import uncollected

if TYPE_CHECKING:
    from caffelite.classifier import Classifier as Classifier
    from caffelite.detector import Detector as Detector
    from caffelite.device import has_nccl as has_nccl
    from caffelite.device import set_device as set_device
    from caffelite.device import set_mode_cpu as set_mode_cpu
    from caffelite.device import set_mode_gpu as set_mode_gpu
    from caffelite.device import set_multiprocess as set_multiprocess
    from caffelite.device import set_solver_count as set_solver_count
    from caffelite.device import set_solver_rank as set_solver_rank
    from caffelite.device import solver_count as solver_count
    from caffelite.device import solver_rank as solver_rank
    from caffelite.engine import Blob as Blob
    from caffelite.errors import CaffeError as CaffeError
    from caffelite.layers import TEST as TEST
    from caffelite.layers import TRAIN as TRAIN
    from caffelite.layers import Layer as Layer
    from caffelite.layers import layer_type_list as layer_type_list
    from caffelite.log import init_log as init_log
    from caffelite.log import set_logging_disabled as set_logging_disabled
    from caffelite.net import Net as Net
    from caffelite.net.modes import set_phase_test as set_phase_test
    from caffelite.net_spec import NetSpec as NetSpec
    from caffelite.net_spec import params as params
    from caffelite.net_spec import to_proto as to_proto
    from caffelite.rng import set_random_seed as set_random_seed
    from caffelite.solvers import NCCL as NCCL
    from caffelite.solvers import AdaDeltaSolver as AdaDeltaSolver
    from caffelite.solvers import AdaGradSolver as AdaGradSolver
    from caffelite.solvers import AdamSolver as AdamSolver
    from caffelite.solvers import NesterovSolver as NesterovSolver
    from caffelite.solvers import RMSPropSolver as RMSPropSolver
    from caffelite.solvers import SGDSolver as SGDSolver
    from caffelite.solvers import Solver as Solver
    from caffelite.solvers import get_solver as get_solver
    from caffelite.timer import Timer as Timer

_provenance.start_recording()

_EXPORTS = {
    "classifier": ["Classifier"],
    "detector": ["Detector"],
    "device": [
        "has_nccl", "set_device", "set_mode_cpu", "set_mode_gpu", "set_multiprocess", "set_solver_count",
        "set_solver_rank", "solver_count", "solver_rank",
    ],
    "engine": ["Blob"],
    "errors": ["CaffeError"],
    "layers": ["TEST", "TRAIN", "Layer", "layer_type_list"],
    "log": ["init_log", "set_logging_disabled"],
    "net": ["Net"],
    "net.modes": ["set_phase_test"],
    "net_spec": ["NetSpec", "params", "to_proto"],
    "rng": ["set_random_seed"],
    "solvers": [
        "NCCL", "AdaDeltaSolver", "AdaGradSolver", "AdamSolver", "NesterovSolver", "RMSPropSolver", "SGDSolver",
        "Solver", "get_solver",
    ],
    "timer": ["Timer"],
}  # fmt: skip
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
_SUBMODULES = [
    "_caffe", "classifier", "compat", "coord_map", "db", "deploy", "detector", "dnn", "draw", "formats", "io",
    "layers", "log", "model_libs", "net_spec", "proto", "pycaffe",
]  # fmt: skip
__all__ = [*_HOMES, *_SUBMODULES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with uncollected():
        globals()[name] = value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
