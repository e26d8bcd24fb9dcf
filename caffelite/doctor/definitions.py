"""Nets, solvers, label maps and Darknet cfgs."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from google.protobuf.message import Message

from caffelite import plugins
from caffelite.doctor import references
from caffelite.doctor.findings import ADVICE, Finding, Place, Topic, from_error
from caffelite.doctor.project import Project
from caffelite.errors import CaffeError, DefinitionError, blaming, did_you_mean
from caffelite.formats.darknet import translate_darknet
from caffelite.layers import fillers
from caffelite.net.splits import unknown_bottoms
from caffelite.proto import NetDefinition, fork_of, read_net
from caffelite.proto.caffe_pb2 import (
    TEST,
    TRAIN,
    FillerParameter,
    LabelMap,
    LayerParameter,
    NetParameter,
    NetState,
    Phase,
    SolverParameter,
)
from caffelite.proto.definitions import define
from caffelite.proto.diagnosis import foreign_text
from caffelite.proto.lenient import Skipped, sift
from caffelite.proto.syntax import Field, read_fields, walk
from caffelite.proto.text import decode_text, parse_text
from caffelite.solvers.definition import load_definition
from caffelite.tools.survey import included, survey

_KINDS: dict[type[Message], str] = {NetParameter: "net", SolverParameter: "solver", LabelMap: "label map"}
_REVIVE = "Write it as a class with its own block (docs/writing-a-layer.md), and load that with -layers."
_NAME_THE_DIALECT = "It reads as RoboDNN's, whose cfgs look like Darknet's. If it is, pass -dialect robodnn."
_FOR_TRAINING = re.compile(r"data|loss|accuracy|eval|target", re.IGNORECASE)


def is_named_as_one(file: Path) -> bool:
    """Templates and old copies add a suffix. So do pictures of nets and editors' hidden files, which do not count."""
    name = file.name.lower()
    return ".prototxt" in name and not name.startswith(".") and not name.endswith((".png", ".jpg", ".pdf", ".svg"))


def check_cfg(file: Path, project: Project) -> Iterator[Finding]:
    content = project.read(file)
    kind = foreign_text(content.decode("latin-1"))
    if not kind or "Darknet" not in kind.name:
        return
    project.counts["Darknet cfg"] += 1
    try:
        translate_darknet(file, None)
    except CaffeError as error:
        finding = from_error(error, file, project.name_of(file), Topic.MISTAKES)
        yield finding._replace(topic=Topic.NOTES, advice=_NAME_THE_DIALECT) if _suits_robodnn(content) else finding


def _suits_robodnn(cfg: bytes) -> bool:
    try:
        translate_darknet(cfg, None, "robodnn")
    except CaffeError:
        return False
    return True


def check_prototxt(file: Path, project: Project) -> Iterator[Finding]:
    text, name = decode_text(project.read(file), str(file)), project.name_of(file)
    root = read_fields(text)
    if foreign_text(text):
        parse_text(text, NetParameter, str(file))  # its error says what the file is
    if (kind := _kind(root)) is None:
        what = "This is not a net, a solver or a label map, and was not examined."
        yield Finding(Topic.NOTES, what, "If a fork's own tool reads it, that tool needs the fork.", Place(name))
        return
    project.counts[_KINDS[kind]] += 1
    yield from references.check(root, file, project)
    sifted, skipped = sift(text, kind)
    unknown: list[tuple[str, int]] = []
    try:
        for definition in _nets(parse_text(sifted, kind, str(file)), str(file), sifted, skipped):
            unknown += _unknown_types(definition, project)
            yield from _mistakes(definition, skipped, name, project)
    except CaffeError as error:
        yield from_error(error, file, name, Topic.TEMPLATES if "placeholder" in str(error) else Topic.MISTAKES)
        written = [(block.text_of("type"), block.line) for block in walk(root) if block.name in ("layer", "layers")]
        supplied = {*plugins.installed(), *project.own_types}
        unknown = unknown or [(named, line) for named, line in written if fork_of(named) or named in supplied]
    for layer_type, line in unknown:
        yield from _unknown_type(layer_type, Place(name, line), project)
    yield from _unknown_fillers(root, name)
    absent = {layer_type for layer_type, _ in unknown}
    for skip in skipped:
        is_of_absent = skip.layer and skip.layer.text_of("type") in absent and skip.owner.endswith("LayerParameter")
        if not is_of_absent:  # its type and its own block have just been named
            yield _unknown_field(skip, Place(name, skip.field.line))


def _kind(root: Field) -> type[Message] | None:
    """The message that has the most of these fields. A text that is broken from the start counts as a net."""
    votes = {kind: sum(field.name in kind.DESCRIPTOR.fields_by_name for field in root.fields) for kind in _KINDS}
    best = max(votes, key=votes.__getitem__)
    has_layers = any(field.name in ("layer", "layers") for field in root.fields)
    return NetParameter if has_layers else best if 2 * votes[best] >= len(root.fields) else None


def _nets(message: Message, origin: str, text: str, skipped: Sequence[Skipped]) -> Iterator[NetDefinition]:
    """The net, or the nets inside a solver, which is checked after them."""
    if isinstance(message, NetParameter):
        yield define(message, origin, text, skipped)
    elif isinstance(message, SolverParameter):
        inside = [message.net_param, message.train_net_param, *message.test_net_param]
        yield from (read_net(net) for net in inside if net.ByteSize())
        if all(skip.kind != "value" for skip in skipped):  # or it would lack what a placeholder stands for
            with blaming(origin):
                load_definition(message)


def _unknown_types(definition: NetDefinition, project: Project) -> list[tuple[str, int]]:
    known = project.known_types
    return [(p.type, _line(definition, n)) for n, p in enumerate(definition.param.layer) if p.type not in known]


def _unknown_type(name: str, place: Place, project: Project) -> Iterator[Finding]:
    if name in plugins.installed():
        return
    if script := project.own_types.get(name):
        yield Finding(Topic.NOTES, f"{name} is defined in {script}.", f"Pass -layers {script}, or import it.", place)
        return
    fork, source = fork_of(name), project.source_of(name)
    if not name:
        yield Finding(Topic.MISTAKES, "A layer has no type.", ADVICE[Topic.MISTAKES], place)
    elif not fork and not source and (guess := did_you_mean(name, sorted(project.known_types))):
        yield Finding(Topic.TYPES, f"{name}.{guess}", "Correct the name.", place)
    else:
        what = f"{name}, from {fork or 'a fork that caffelite does not know'}."
        what += f" Its source is {project.name_of(source)}." if source else ""
        aside = "By its name, only training or scoring needs it. " if _FOR_TRAINING.search(name) else ""
        yield Finding(Topic.TYPES, what, aside + _REVIVE, place)


def _unknown_fillers(root: Field, name: str) -> Iterator[Finding]:
    for block in walk(root):
        if block.name.endswith("filler") and (filler_type := block.text_of("type")):
            try:
                fillers.check((1, 1, 1, 1), FillerParameter(type=filler_type))
            except DefinitionError as error:
                advice = "Write another. A filler matters only where no weights are loaded."
                yield Finding(Topic.FIELDS, str(error), advice, Place(name, block.line))


def _unknown_field(skip: Skipped, place: Place) -> Finding:
    if "placeholder" in skip.complaint:
        return Finding(Topic.TEMPLATES, skip.complaint, ADVICE[Topic.TEMPLATES], place)
    what = skip.complaint.removesuffix(" It is not supported.")
    what = f"{skip.field.name}: {what}" if skip.kind == "value" else what
    if "Did you mean" in what or "It belongs" in what or (skip.kind != "field" and "fork" not in what):
        return Finding(Topic.FIELDS, what, "Correct it.", place)
    if skip.layer:
        advice = "Delete it if it does not change the result. If it does, replace the layer (docs/writing-a-layer.md)."
    else:
        advice = "Delete it. Training may then differ from the fork's."
    return Finding(Topic.FIELDS, what, advice, place)


def _mistakes(definition: NetDefinition, skipped: Sequence[Skipped], name: str, project: Project) -> Iterator[Finding]:
    """What stops the layers that can be set up without data, in each phase that has a source."""

    def avoid(layer: LayerParameter) -> bool:
        return layer.type not in project.known_types or _may_touch_files(layer)

    layers = definition.param.layer
    rules = [rule for layer in layers for rule in (*layer.include, *layer.exclude)]
    is_staged = any(field.name != "phase" for rule in rules for field, _ in rule.ListFields())
    stages = definition.param.state.stage
    train, test = NetState(phase=TRAIN, stage=stages), NetState(phase=TEST, stage=stages)
    trains_differently = included(definition, train).keys() - included(definition, test).keys()
    phases: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
    for state in (train, test) if trains_differently else (test,):
        steps = list(survey(definition, state, skipped, avoid))
        mistakes = [(step.number, step.error) for step in steps if step.error and "filler name" not in step.error]
        if not is_staged and any(not step.param.bottom for step in steps):
            mistakes += [(steps[n].number, error) for n, error in unknown_bottoms([step.param for step in steps])]
        for mistake in mistakes:
            phases[mistake].append(Phase.Name(state.phase))
    for (number, error), where in phases.items():
        what = f"In {where[0]}: {error}" if trains_differently and len(where) == 1 else error
        yield Finding(Topic.MISTAKES, what, ADVICE[Topic.MISTAKES], Place(name, _line(definition, number)))


def _may_touch_files(layer: LayerParameter) -> bool:
    """Whether setting it up could read data, write a file or import a module."""
    reads = not layer.bottom and layer.type not in ("Input", "DummyData", "MemoryData", "Parameter")
    writes = not layer.top or layer.detection_output_param.HasField("save_output_param")
    return reads or writes or layer.type in ("Python", "DetectionEvaluate", "InfogainLoss")


def _line(definition: NetDefinition, number: int) -> int:
    return (definition.lines[number] if number < len(definition.lines) else None) or 0
