"""The ONNX project's node test cases: which apply here, and how one is run."""

import copy
import re
import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from onnxcshap.frontend.model import load_model
from onnxcshap.frontend.ops.sequences import TensorSequence
from onnxcshap.frontend.registry import LOWERINGS
from onnxcshap.frontend.tensor import Addressed, Constant, flat_node
from onnxcshap.frontend.walker import lower
from onnxcshap.graph.evaluate import evaluate
from onnxcshap.graph.node import Axes, variable
from onnxcshap.graph.primitives import concatenate, inline_steps, sized
from onnxcshap.plumbing.plugins import load_builtins
from onnxcshap.runtime.machine import open_device
from onnxcshap.runtime.planning.memory import FIRST_OPEN, Buffer, Counts, Place
from onnxcshap.runtime.program import Program
from onnxcshap.runtime.scratch import Scratch
from onnxcshap.structure.selections import find_selections

# A pattern for the names of cases, and why they are left out. The docs page shows this table.
EXCLUSIONS = {
    "^bernoulli|^training_dropout(?!_zero_ratio)": "The result is random, so the node is refused.",
    "^batchnorm.*training_mode": "Training mode mixes the samples of a batch, so it is refused.",
    "^equal_string|STRING": "Strings have no rule.",
    "^(identity|if)_opt|seq_none": "Optional values have no rule.",
    "e8m0_.*_to_FLOAT8E8M0": "A cast to bare exponents is refused.",
    "^attention.*_bf16": (
        "The expected values round each inner step to bfloat16. Here they are float32, and the "
        "tolerance is less than one bfloat16 step."
    ),
    "^averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "The expected mean counts taps that lie beyond the padding. ONNX Runtime does not count "
        "them, and its result is the one given here."
    ),
    "^dft_inverse(_opset19)?$": (
        "Where the exact value is 0, the expected one is 1.9e-7 of rounding, above the tolerance."
    ),
    "^dynamicquantizelinear(_expanded)?$": (
        "One value lies exactly between two levels, and only float32 rounding of the scale decides."
    ),
    "^logsoftmax_small_log_probability.*expanded(_ver18)?$": (
        "The older expansions take the logarithm of a sum that rounds to 1."
    ),
}

if tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24):
    EXCLUSIONS["^maxunpool_export_with_output_shape|^resize_downsample_scales.*align_corners"] = (
        "The expected values changed in onnx 1.24, and the newer ones are met."
    )

# The inputs that must be known before the model runs: by their name in any operator's schema,
KNOWN_NAMES = {
    *("shape", "axes", "axis", "starts", "ends", "steps", "pads", "repeats", "split", "size"),
    *("roi", "scales", "sizes", "K", "depth", "output_shape", "image_shape", "block_shape"),
    *("dft_length", "frame_step", "frame_length", "training_mode", "ratio", "position", "count"),
}
# and by their position.
KNOWN_POSITIONS = {
    "Compress": [1],
    "ConstantOfShape": [0],
    "If": [0],
    "Loop": [0, 1],
    "MelWeightMatrix": range(5),
    "NonMaxSuppression": range(5),
    "Range": range(3),
    "Trilu": [1],
    **dict.fromkeys(["NonZero", "Unique", "HannWindow", "HammingWindow", "BlackmanWindow"], (0,)),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], (1, 2, 3, 4, 7)),
}

_MAX_EXPANSION = 40  # nodes


@dataclass(frozen=True)
class Case:
    name: str
    source: object  # onnx's own record
    operator: onnx.NodeProto  # for an expanded case, the node that it spells out

    @property
    def exclusion(self):
        """The pattern that leaves this case out, if any does."""
        return next((pattern for pattern in EXCLUSIONS if re.search(pattern, self.name)), None)

    @property
    def model(self):
        """A case has the opset in which its operator last changed, which may be before 7."""
        model = copy.deepcopy(self.source.model)
        for opset in model.opset_import:
            opset.version = opset.version if opset.domain else max(opset.version, 7)
        return model

    @property
    def inputs(self):
        names = [port.name for port in self.source.model.graph.input]
        return dict(zip(names, map(_array, self.source.data_sets[0][0]), strict=True))

    @property
    def outputs(self):
        """The expected arrays, with the items of a sequence one by one."""
        values = map(_array, self.source.data_sets[0][1])
        return [a for value in values for a in (value if isinstance(value, list) else [value])]

    @property
    def data_names(self):
        """The inputs that may depend on the data."""
        node = self.operator
        formal = onnx.defs.get_schema(node.op_type, domain=node.domain).inputs
        known = {
            name
            for i, name in enumerate(node.input)
            if formal[min(i, len(formal) - 1)].name in KNOWN_NAMES
            or i in KNOWN_POSITIONS.get(node.op_type, ())
        }
        return [name for name in self.inputs if name not in known]


def _array(value):
    if isinstance(value, list):
        return [_array(item) for item in value]
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


@cache
def node_cases():
    """Those of every operator with a lowering, and the short expansions that need no other."""
    load_builtins()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow on purpose
        sources = {source.name: source for source in collect_testcases(None)}
    cases = []
    for name, source in sorted(sources.items()):
        nodes = source.model.graph.node
        if len(nodes) <= _MAX_EXPANSION and all((n.domain, n.op_type) in LOWERINGS for n in nodes):
            plain = sources.get(name.partition("_expanded")[0], source)
            cases.append(Case(name.removeprefix("test_"), source, plain.model.graph.node[-1]))
    return cases


def _compiled(outputs, inputs, dtype):
    """Like `evaluate`, through the CPU's kernels."""
    result = sized(concatenate(outputs), sum(node.size for node in outputs))
    buffers = [
        Buffer(size, Axes.SAMPLE, FIRST_OPEN + i)
        for i, size in enumerate([sum(node.size for node in inputs), result.size])
    ]
    starts = np.cumsum([0, *[node.size for node in inputs]]).tolist()
    places = {node: Place(buffers[0], start) for node, start in zip(inputs, starts, strict=False)}
    scratch = Scratch(open_device("cpu", 1), dtype)
    found = np.full(result.size, np.nan, dtype)
    given = np.concatenate([row.ravel() for row in inputs.values()]).astype(dtype)
    program = Program(places, [(result, Place(buffers[1]), result.size)], scratch)
    program.run(Counts(), [given, found], False)
    return np.split(found, np.cumsum([node.size for node in outputs])[:-1])


def run(case, variables, compiled):
    """The case's outputs, with these inputs depending on the data and the others constant."""
    given = {}

    def tensor(value, varies):
        if isinstance(value, list):
            return TensorSequence(tensor(item, varies) for item in value)
        if not varies or value.size == 0:
            return Constant(value)
        node = variable("x", value.size)
        given[node] = value.astype(np.float64).reshape(1, -1)
        return Addressed.of(node, value.shape, value.dtype)

    model = load_model(case.model)
    inputs = {name: tensor(value, name in variables) for name, value in case.inputs.items()}
    outputs = lower(model, inputs, [port.name for port in model.outputs])
    tensors = [t for output in outputs for t in getattr(output, "items", [output])]
    moving = [t for t in tensors if t.size and not isinstance(t, Constant)]
    nodes = inline_steps(find_selections([flat_node(t) for t in moving]))
    nodes = [sized(node, t.size) for node, t in zip(nodes, moving, strict=True)]
    if compiled and nodes:
        is_single = all(t.dtype == np.float32 for t in moving)
        values = iter(_compiled(nodes, given, np.dtype(np.float32 if is_single else np.float64)))
    else:
        values = iter(evaluate(nodes, given))
    return [
        next(values).reshape(t.shape)
        if any(t is other for other in moving)
        else (t.value if t.size else np.zeros(t.shape))
        for t in tensors
    ]
