"""Small streaming models, and ONNX Runtime run on them frame by frame."""

import numpy as np
import onnxruntime
from graphs import Graph
from onnx import TensorProto, helper
from small_models import normal


def with_outputs(graph, outputs):
    """`outputs` has a tensor and its shape for each name."""
    nodes = [helper.make_node("Identity", [t.name], [name]) for name, (t, _) in outputs.items()]
    declared = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, (_, shape) in outputs.items()
    ]
    made = helper.make_graph(graph.nodes + nodes, "stream", graph.inputs, declared, graph.constants)
    return helper.make_model(made, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def recurrent(frame=4, outputs=2, names=("h", "h_out")):
    """A convolution over the frame, and a gated state."""
    graph = Graph()
    x, h = graph.input("x", [frame], 1), graph.input(names[0], [3], 1)
    maps = x.op("Reshape", [1, 1, frame]).op("Conv", normal(2, 1, 2)).op("Relu").op("Flatten")
    drive = maps.op("MatMul", normal(2 * frame - 2, 3) / frame**0.5) + h.op(
        "MatMul", normal(3, 3) / 2
    )
    new = drive.op("Tanh") * 0.5 + h * drive.op("Sigmoid")
    y = new.op("MatMul", normal(3, outputs))
    return with_outputs(graph, {"y": (y, [1, outputs]), names[1]: (new, [1, 3])})


def enhancer(bins=33):
    """Masks a complex frame by its power beside that of the frames before."""
    graph = Graph()
    z, floor = graph.input("spec_in", [bins, 2], 1), graph.input("cache_in", [bins, 1], 1)
    power = (z * z).op("ReduceSum", [2])
    mask = (power - floor * 2.0).op("Sigmoid")
    new = floor * 0.6 + power * 0.4
    return with_outputs(
        graph, {"spec_out": (z * mask, [1, bins, 2]), "cache_out": (new, [1, bins, 1])}
    )


def detector(frame=80, cycles=10):
    """A leaky sum of the power at one frequency, in so many cycles a frame."""
    graph = Graph()
    x, state = graph.input("input", [frame], 1), graph.input("state", [1], 1)
    wave = np.exp(2j * np.pi * cycles * np.arange(frame) / frame) * np.hanning(frame) * 4 / frame
    parts = x.op("MatMul", np.stack([wave.real, wave.imag], 1))
    new = state * 0.8 + (parts * parts).op("ReduceSum", [1])
    return with_outputs(
        graph, {"output": ((new * 4.0 - 2.0).op("Sigmoid"), [1, 1]), "stateN": (new, [1, 1])}
    )


class FrameByFrame:
    def __init__(self, model, pairs, held=None):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, 1
        source = model.SerializeToString() if hasattr(model, "graph") else str(model)
        self.session, self.pairs = onnxruntime.InferenceSession(source, options), pairs
        ports = {port.name: port.shape for port in self.session.get_inputs()}
        self.name, self.held = next(iter(ports)), held or {}
        self.zeros = {
            name: np.zeros([n if isinstance(n, int) else 1 for n in ports[name]], np.float32)
            for name in pairs
        }
        self.wanted = [self.session.get_outputs()[0].name, *pairs.values()]

    def __call__(self, frames, state=None):
        """The outputs, as (frames, *shape without the batch)."""
        state, outputs = self.zeros | (state or {}), []
        for frame in np.asarray(frames, np.float32):
            y, *new = self.session.run(self.wanted, {self.name: frame[None], **state, **self.held})
            state = dict(zip(self.pairs, new, strict=True))
            outputs.append(y[0])
        return np.array(outputs, float)
