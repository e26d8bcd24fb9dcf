"""A solver's definition: checking it, and building the nets that it names."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from google.protobuf.message import Message

from caffelite.encoding import to_text
from caffelite.errors import DefinitionError, blaming
from caffelite.files import StrPath, as_path
from caffelite.net import Net, scores
from caffelite.net.average_precision import check_version
from caffelite.proto import NetDefinition, read_net, read_solver
from caffelite.proto.caffe_pb2 import TEST, TRAIN, NetParameter, NetState, Phase, SolverParameter
from caffelite.solvers import rates
from caffelite.solvers.label_maps import check_label_maps
from caffelite.solvers.ranks import Ranks

Source = StrPath | bytes | Message

_TRAIN_NETS = "net", "net_param", "train_net", "train_net_param"
_LEAST = {"iter_size": 1, "average_loss": 1, "max_iter": 0, "display": 0, "snapshot": 0, "test_interval": 0}


def load_definition(source: Source) -> SolverParameter:
    """A checked copy of a solver (a path, prototxt text or a message), with its snapshot prefix filled in."""
    param = read_solver(source)
    path = "" if isinstance(source, Message) or not os.path.isfile(source) else os.fsdecode(source)  # noqa: PTH113
    with blaming(path):
        _check(param)
    default, prefix = Path(path or "solver").with_suffix(""), param.snapshot_prefix
    if not prefix or as_path(prefix).is_dir():
        param.snapshot_prefix = to_text(str(Path(prefix, default.name) if prefix else default))
    return param


def build_nets(param: SolverParameter, ranks: Ranks, precision: str = "f32") -> tuple[Net, list[Net]]:
    """The train net, and the test nets, which use its very weights. All start from the definition's `weights`.

    Ranks other than the first get only a train net, whose weights are still to come.
    """
    train = _read(*_given(param, *_TRAIN_NETS))
    net = _build(train, TRAIN, param.train_state, precision)
    if ranks.rank:
        return net, []
    test_nets = [_build(test, TEST, state, precision) for test, state in _tests(param, lambda: train)]
    check_label_maps(net, test_nets)
    for number, test_net in enumerate(test_nets):
        if param.eval_type == "detection" and not scores.rankings(test_net, by_shape=True):
            raise DefinitionError(
                f'eval_type is "detection", but none of the outputs of test net #{number}, {test_net.outputs}, '
                "comes from a DetectionEvaluate layer"
            )
        test_net.share_with(net, quiet=bool(param.weights))
    if weights := [path.strip() for entry in param.weights for path in entry.split(",") if path.strip()]:
        net.copy_from(*weights)
        trained = {parameter.blob.data_storage for parameter in net.wiring.parameters}
        for test_net in test_nets:
            if any(parameter.blob.data_storage not in trained for parameter in test_net.wiring.parameters):
                test_net.copy_from(*weights)
    return net, test_nets


def first_test_net(param: SolverParameter) -> tuple[NetDefinition, NetState]:
    """Its definition and its state. A solver that makes no tests gives its train net's definition."""
    train = partial(_read, *_given(param, *_TRAIN_NETS))
    definition, state = next(iter(_tests(param, train)), None) or (train(), NetState())
    return definition, _state(definition, TEST, state)


def _tests(param: SolverParameter, train: Callable[[], NetDefinition]) -> list[tuple[NetDefinition, NetState]]:
    tests = [*map(_read, param.test_net_param), *map(_read, param.test_net)]
    tests += [train() for _ in param.test_iter[len(tests) :]]
    return list(zip(tests, list(param.test_state) or [NetState()] * len(tests), strict=True))


def _check(param: SolverParameter) -> None:
    if len(_given(param, *_TRAIN_NETS)) != 1:
        raise DefinitionError("a solver needs exactly one of net, net_param, train_net and train_net_param")
    for field, least in _LEAST.items():
        if getattr(param, field) < least:
            raise DefinitionError(f"{field} must be at least {least}, not {getattr(param, field)}")
    if param.regularization_type not in ("L1", "L2"):
        raise DefinitionError(f'regularization_type must be "L1" or "L2", not "{param.regularization_type}"')
    if param.eval_type not in ("classification", "detection"):
        raise DefinitionError(f'eval_type must be "classification" or "detection", not "{param.eval_type}"')
    check_version(param.ap_version)
    rates.check(param)

    listed, tests = len(param.test_net) + len(param.test_net_param), len(param.test_iter)
    if tests < listed or (tests > listed and not _given(param, "net", "net_param")):
        raise DefinitionError(f"test_iter must be given once for each of the {listed} test nets, not {tests} times")
    if len(param.test_state) not in (0, tests):
        raise DefinitionError(f"test_state must be given once for each of the {tests} test nets, or not at all")
    if tests and not param.test_interval:
        raise DefinitionError("a solver with a test_iter needs a test_interval")


def _given(param: SolverParameter, *fields: str) -> list[str | NetParameter]:
    return [value for field, value in param.ListFields() if field.name in fields]


def _read(source: str | NetParameter) -> NetDefinition:
    return read_net(as_path(source) if isinstance(source, str) else source)


def _build(definition: NetDefinition, phase: Phase.ValueType, solvers_state: NetState, precision: str) -> Net:
    state = _state(definition, phase, solvers_state)
    return Net(definition, state.phase, state.level, solvers_state.stage, precision=precision)


def _state(definition: NetDefinition, phase: Phase.ValueType, solvers_state: NetState) -> NetState:
    state = NetState(phase=phase)
    state.MergeFrom(definition.param.state)
    state.MergeFrom(solvers_state)
    return state
