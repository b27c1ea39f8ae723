"""Pairs a streaming model's state inputs with the outputs that feed them at the next frame."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_graphsurgeon as gs

from onnxcshap.errors import InputError, choice
from onnxcshap.frontend.model import Model, Port
from onnxcshap.frontend.switches import is_length
from onnxcshap.frontend.tensor_names import words_of

_SIDE = re.compile(r"^(in|out)(put)?$|^(new|next|old|prev|previous|past|present|updated|initial)$")
_STATE = re.compile(r"state|cache|hidden|cell|mem|buf|^[hc]\d*$")
_HOW = "name each pair, as in --state {0}={1}, or stream={{{0!r}: {1!r}}} in Python"


@dataclass(frozen=True)
class Pairing:
    pairs: Mapping[str, str]  # the output for each state input
    doubt: str = ""  # why the rest cannot be paired


def _stem(name: str) -> str:
    """What `cache_in_3` and `cache_out_3` share, or `h0` and `hn`, or `state` and `stateN`."""
    stem = "".join(word for word in words_of(name.removesuffix(":0")) if not _SIDE.match(word))
    return re.sub(r"^([hc]|.*state)[0nxy]$", r"\1", stem)


def _stems(inputs: Sequence[Port], outputs: Sequence[Port]) -> dict[str, str]:
    """Numbers say nothing where the sides count differently, as `input_1` and `output_0` do."""
    stems = {port.name: _stem(port.name) for port in (*inputs, *outputs)}
    families = {name: re.sub(r"\d+", "", stem) for name, stem in stems.items()}
    for family in set(families.values()):
        ours, theirs = (
            [p.name for p in side if families[p.name] == family] for side in (inputs, outputs)
        )
        if {stems[name] for name in ours} - {""} == {stems[name] for name in theirs} - {""}:
            continue
        if not family or len(ours) == len(theirs):
            stems |= dict.fromkeys([*ours, *theirs], family * (len(ours) == 1))
    return stems


def _alike(a: Port, b: Port) -> bool:
    if a.dims is None or b.dims is None:
        return a.dtype == b.dtype
    return (a.dtype, len(a.dims)) == (b.dtype, len(b.dims)) and all(
        m == n or isinstance(m, str) or isinstance(n, str)
        for m, n in zip(a.dims, b.dims, strict=True)
    )


def _by_name(inputs: Sequence[Port], outputs: Sequence[Port]) -> dict[str, str]:
    """The first output is the model's answer, as in `spec_in` and `spec_out`, unless it is named
    as state. So may a second be, where it goes with an input's imaginary part."""
    stems, pairs = _stems(inputs, outputs), {}
    for port in inputs:
        stem = stems[port.name]
        namesakes = [each for each in inputs if stems[each.name] == stem]
        found = [each for each in outputs if stems[each.name] == stem and _alike(port, each)]
        is_data = _is_answer(found[0], outputs) if found else True
        if stem and len(found) == len(namesakes) == 1 and (_STATE.search(stem) or not is_data):
            pairs[port.name] = found[0].name
    return pairs


def _is_answer(port: Port, outputs: Sequence[Port]) -> bool:
    is_part = re.search(r"(?i)imag|(?<![a-z])(im|i|q)(?![a-z])", port.name)
    return port is outputs[0] or bool(is_part and _alike(port, outputs[0]))


def _is_length(port: Port) -> bool:
    """A model of speech takes its utterances' lengths, and gives those of its outputs."""
    return port.dtype.kind == "i" and is_length(port.name)


def _updated(output: gs.Tensor) -> set[str]:
    """The tensors whose next value it could be: those that it is computed from, and is no mere copy
    of. An LSTM's cell and hidden states each go their own way."""
    seen, pending = set(), [(output, False)]
    while pending:
        tensor, is_changed = pending.pop()
        if (tensor.name, is_changed) in seen:
            continue
        seen.add((tensor.name, is_changed))
        for node in tensor.inputs:
            other = 5 if node.outputs[2:] == [tensor] else 6  # an LSTM's initial_h, or initial_c
            read = [t for place, t in enumerate(node.inputs) if (node.op, place) != ("LSTM", other)]
            pending += [
                (t, is_changed or node.op != "Identity") for t in read if node.op != "Shape"
            ]
    return {name for name, is_changed in seen if is_changed}


def _likelier_order(model: Model, inputs: list[str], outputs: list[str]) -> dict[str, str] | None:
    """Pairs in which each output updates its input, if those by order are not such."""
    tensors = model.graph.tensors()
    if len(inputs) < 2 or not tensors.keys() >= set(outputs):
        return None
    options = {output: _updated(tensors[output]) & set(inputs) for output in outputs}
    if all(name in options[output] for name, output in zip(inputs, outputs, strict=True)):
        return None
    found: dict[str, str] = {}
    for output in sorted(outputs, key=lambda each: len(options[each])):  # earlier layers first
        if len(free := options[output] - found.keys()) != 1:
            return None
        found[free.pop()] = output
    return {name: found[name] for name in inputs}


def find_pairs(model: Model) -> Pairing:
    """By name, and then by order among those of one shape."""
    given = [p for p in model.inputs if not _is_length(p)]
    pairs = _by_name(given, model.declared_outputs)
    inputs = [port for port in given if port.name not in pairs]
    answers = [port for port in model.declared_outputs if port.name not in pairs.values()]
    outputs = [port for port in answers if not _is_answer(port, answers)]
    outputs = [p for p in outputs if not _is_length(p)]
    for output in outputs:
        ours = [port for port in inputs if _alike(port, output)]
        theirs = [port for port in outputs if any(_alike(port, each) for each in ours)]
        if len(ours) > len(theirs) or ours == inputs:  # the frame comes first, by custom
            ours = [port for port in ours if port is not inputs[0]]
        if len(ours) == len(theirs) and all(map(_alike, ours, theirs)):
            if likelier := _likelier_order(model, _names(ours), _names(theirs)):
                how = _HOW.format(*next(iter(likelier.items())))
                doubt = f"the order of {_names(theirs)} is not that of {_names(ours)}, by the graph"
                return Pairing(pairs, f"{doubt}, which suggests {likelier}; {how}")
            pairs |= dict(zip(_names(ours), _names(theirs), strict=True))
        elif ours:
            doubt = f"the inputs {_names(ours)} and the outputs {_names(theirs)} have one shape"
            return Pairing(pairs, f"{doubt}; {_HOW.format(ours[0].name, theirs[0].name)}")
    if given and len(pairs) == len(given):  # the frame is named like state
        del pairs[given[0].name]
    return Pairing({port.name: pairs[port.name] for port in model.inputs if port.name in pairs})


def _names(ports: Sequence[Port]) -> list[str]:
    return [port.name for port in ports]


def unpaired(model: Model, name: str) -> InputError:
    """For an input of a stream that has no data."""
    free = [port.name for port in model.declared_outputs[1:]]
    free = [each for each in free if each not in (model.state or {}).values()]
    return InputError(
        f"{name!r} is not in the input, and is paired with no output as state; give its data by "
        f"name, or {_HOW.format(name, next(iter(free), 'OUTPUT'))}"
        + f". The other outputs are {free}"
        * bool(free)
    )


def _checked(model: Model, stream: object) -> dict[str, str]:
    inputs = {port.name: port for port in model.inputs}
    outputs = {port.name: port for port in model.declared_outputs}
    if stream is True:
        found = find_pairs(model)
        if found.doubt:
            raise InputError(f"the model's state cannot be paired: {found.doubt}")
        if not found.pairs:
            raise InputError(
                f"the model has no state to stream: none of its inputs {list(inputs)} pairs with "
                f"one of its outputs {list(outputs)} by name or shape. Without a stream, each "
                "frame is a sample; with state, " + _HOW.format("INPUT", "OUTPUT")
            )
        return dict(found.pairs)
    if not isinstance(stream, Mapping):
        raise InputError(f"stream must be True, or a dict of outputs by input, not {stream!r}")
    for name, output in stream.items():
        ports = (
            inputs[choice("state input", name, list(inputs))],
            outputs[choice("state output", output, list(outputs))],
        )
        if None not in (dims := [port.dims for port in ports]) and not _alike(*ports):
            raise InputError(
                f"the state {name!r} is {ports[0].dtype} of shape {dims[0]}, and the output "
                f"{output!r} is {ports[1].dtype} of shape {dims[1]}"
            )
    return dict(stream)


def as_stream(model: Model, stream: object, fixed: Sequence[str]) -> Model:
    """The model, to be read as one frame's. `stream` is True, or the pairs themselves."""
    if stream is None or stream is False or model.state is not None:
        return model
    pairs = _checked(model, stream)
    outputs = tuple(port for port in model.outputs if port.name not in pairs.values())
    inputs = tuple(
        replace(port, frames="no", is_switch=False)  # since state changes from frame to frame
        if port.name in pairs
        else replace(port, frames="maybe" if is_held else "yes")
        for port in model.inputs
        for is_held in [port.name in fixed or port.dtype.kind in "biu"]
    )
    if len(pairs) == len(inputs):
        raise InputError("a stream needs an input that is not state")
    # A bare cell answers with its state.
    return replace(model, inputs=inputs, outputs=outputs or model.outputs[:1], state=pairs)
