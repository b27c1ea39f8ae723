"""Healthy models in several spellings, and faults planted in them.

A fault's function returns the model and the nodes that the finding must name.
"""

import numpy as np
import onnx
from definitions import Activation, BatchNorm, Conv, Dense, MagnitudePool, Product
from graphs import Graph, Tensor
from networks import build_model, feed
from onnx import helper, numpy_helper

SHAPE = (2, 6, 6)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def complex_normal(*shape, seed=0):
    return normal(*shape, seed=seed) + 1j * normal(*shape, seed=seed + 100)


def dense(inputs, outputs, seed=0, gauss=False):
    weight = complex_normal(outputs, inputs, seed=seed) / inputs**0.5
    return Dense(weight, complex_normal(outputs, seed=seed) / 4, gauss)


def layers(gauss=False):
    whitening = np.eye(2)[..., None] + normal(2, 2, 3) / 4
    return [
        Conv(complex_normal(3, 2, 3, 3) / 4, complex_normal(3) / 4),
        BatchNorm(complex_normal(3) / 4, whitening, complex_normal(3, seed=1) / 4),
        Activation("crelu"),
        MagnitudePool((2, 2), 2),
        dense(12, 6, gauss=gauss),
        Activation("crelu"),
        Product([dense(6, 4, 1), Activation("cardioid")], [dense(6, 4, 2)]),
        Activation("magnitude"),
    ]


def cnn(layout="trailing", gauss=False):
    return build_model(layers(gauss), SHAPE, layout)


def cnn_data(layout="trailing"):
    return [feed(complex_normal(4, *SHAPE, seed=seed), layout) for seed in (1, 2)]


def nodes_of(model, op_type):
    return [node for node in model.graph.node if node.op_type == op_type]


def named(*nodes):
    return [f"{node.op_type} {node.name!r}" for node in nodes]


def change_weights(model, node, change, which=1):
    (tensor,) = [t for t in model.graph.initializer if t.name == node.input[which]]
    values = change(numpy_helper.to_array(tensor).copy())
    tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float32), tensor.name))


def insert_after(model, node, make):
    """Puts `make(result)` in place of the node's result. Returns the new nodes."""
    graph, name = Graph(), node.output[0]
    graph.nodes, graph.constants = [None] * 1000, [None] * 1000  # so that the names are new
    node.output[0] = f"{name}_before"
    make(Tensor(graph, node.output[0]))
    made = graph.nodes[1000:]
    made[-1].output[0] = name
    place = list(model.graph.node).index(node) + 1
    for offset, each in enumerate(made):
        model.graph.node.insert(place + offset, each)
    model.graph.initializer.extend(graph.constants[1000:])
    return made


def flipped(model, node):
    node.op_type = {"Sub": "Add", "Add": "Sub"}[node.op_type]
    return model, named(node)


def pair_model(body, shape, result):
    """A model of `body(re, im)`, which returns two parts, with their magnitude as the output."""
    graph = Graph()
    real, imag = body(graph.input("re", shape), graph.input("im", shape))
    return graph.model((real * real + imag * imag + 1e-6).op("Sqrt"), result)


def four_products(apply, shape, result, weights):
    a, b = normal(*weights), normal(*weights, seed=1)
    return pair_model(
        lambda re, im: (apply(re, a) - apply(im, b), apply(im, a) + apply(re, b)), shape, result
    )


def _constant_factor(re, im):
    c, d = normal(5), normal(5, seed=1)
    return re * c - im * d, re * d + im * c


def _stacked_parts(re, im):
    both = re.op("Unsqueeze", [1]).op("Concat", im.op("Unsqueeze", [1]), axis=1)
    a, b = (both.op("MatMul", normal(5, 4, seed=seed)) for seed in (0, 1))
    (aa, ab), (ba, bb) = ([t.op("Gather", k, axis=1) for k in (0, 1)] for t in (a, b))
    return aa - bb, ab + ba


def _attention_scores(re, im):
    (a, b), (c, d) = (
        [t.op("Tanh") for t in (re, im)],
        [t.op("Transpose", perm=[0, 2, 1]) for t in (re, im)],
    )
    return a.op("MatMul", c) - b.op("MatMul", d), a.op("MatMul", d) + b.op("MatMul", c)


def _gauss_of_two_values(re, im):
    c, d = re.op("Tanh"), im.op("Sigmoid")
    reals, imags = re * c, im * d
    return reals - imags, (re + im) * (c + d) - reals - imags


def _map(op_type, **attributes):
    return lambda x, weights: x.op(op_type, weights, **attributes)


# In each, the first Sub is the minus of a complex product.
SPELLINGS = {
    "transposed conv": lambda: four_products(
        _map("ConvTranspose", strides=[2]), [3, 4], [2, 9], (3, 2, 3)
    ),
    "einsum": lambda: four_products(_map("Einsum", equation="bti,oi->bto"), [3, 5], [3, 4], (4, 5)),
    "depthwise conv": lambda: four_products(_map("Conv", group=4), [4, 6], [4, 4], (4, 1, 3)),
    "one input channel": lambda: four_products(_map("Conv"), [1, 6], [8, 6], (8, 1, 1)),
    "wide dense": lambda: four_products(_map("MatMul"), [300], [300], (300, 300)),
    "stacked parts": lambda: pair_model(_stacked_parts, [5], [4]),
    "constant factor": lambda: pair_model(_constant_factor, [5], [5]),
    "attention scores": lambda: pair_model(_attention_scores, [3, 4], [3, 3]),
    "gauss of two values": lambda: pair_model(_gauss_of_two_values, [5], [5]),
}


def wrong_sign_in_the_first_layer():
    model = cnn()
    return flipped(model, nodes_of(model, "Sub")[0])


def wrong_sign_in_gauss_form():
    model = cnn(gauss=True)
    sums = nodes_of(model, "Gemm")[2].output[0]
    return flipped(model, next(node for node in model.graph.node if sums in node.input))


def wrong_sign_in_a_product_of_two_values():
    model = cnn()
    return flipped(model, nodes_of(model, "Sub")[-1])


def lost_term():
    model = cnn()
    layer = nodes_of(model, "Gemm")[1]
    change_weights(model, layer, np.zeros_like)
    return model, named(layer)


def _wrong_block(weights):
    rows, columns = weights.shape[0] // 2, weights.shape[1] // 2
    weights[:rows, columns:] *= -1
    return weights


def wrong_sign_in_block_weights():
    model = cnn("halves")
    layer = nodes_of(model, "Gemm")[0]
    change_weights(model, layer, _wrong_block)
    return model, named(layer)


def folded_whitening(weights):
    matrices = np.eye(2) + normal(len(weights) // 2, 2, 2) / 3
    return np.einsum(
        "cij,jc...->ic...", matrices, weights.reshape(2, -1, *weights.shape[1:])
    ).reshape(weights.shape)


def wrong_sign_under_folded_batch_norm():
    model = cnn("halves")
    (layer,) = nodes_of(model, "Conv")
    change_weights(model, layer, lambda weights: folded_whitening(_wrong_block(weights)))
    return model, named(layer)


def real_part_read_twice():
    model = cnn()
    real, imag = nodes_of(model, "Gather")[:2]
    imag.input[1] = real.input[1]
    return model, named(real, imag)


def unconnected_input():
    model = cnn("two-inputs")
    for node in model.graph.node:
        node.input[:] = ["re" if name == "im" else name for name in node.input]
    return model, ["input 'im'"]


def zeroed_inner_imaginary_part():
    model = cnn("two-inputs")
    made = insert_after(model, nodes_of(model, "Relu")[3], lambda x: x * 0.0)
    return model, named(*made)


def _after_first_relu(make):
    model = cnn()
    return model, insert_after(model, nodes_of(model, "Relu")[0], make)


def batch_norm_in_training_mode():
    ones = np.ones(3)
    model, made = _after_first_relu(
        lambda x: x.op("BatchNormalization", ones, ones, ones, ones, training_mode=1, results=3)
    )
    return model, named(*made)


def dropout_in_training_mode():
    model, made = _after_first_relu(lambda x: x.op("Dropout", 0.5, Tensor(x.graph, "training")))
    model.graph.initializer.append(numpy_helper.from_array(np.array(True), "training"))
    return model, named(*made)


def statistics_of_the_batch():
    model, made = _after_first_relu(lambda x: x - x.op("ReduceMean", [0, 2, 3]))
    return model, named(made[0])


def softmax_over_the_batch():
    model, made = _after_first_relu(lambda x: x.op("Softmax", axis=0))
    return model, named(*made)


def samples_out_of_order():
    model, made = _after_first_relu(lambda x: x.op("Slice", [-1], [-(2**40)], [0], [-1]))
    return model, named(*made)


def batch_size_baked_in():
    model, made = _after_first_relu(lambda x: x.op("Reshape", [1, 3, 4, 4, 2]))
    return model, named(*made)


def pool_reads_one_channel():
    model = cnn("two-inputs")
    gathers = nodes_of(model, "GatherElements")
    source = next(node for node in model.graph.node if node.output[0] == gathers[0].input[0])
    insert_after(model, source, lambda x: x.op("Gather", [0, 0, 0], axis=1))
    return model, named(*nodes_of(model, "MaxPool"))


def logarithm_without_a_guard():
    model = cnn()
    made = insert_after(model, nodes_of(model, "Sqrt")[-1], lambda x: (x - 1.0).op("Log"))
    return model, named(made[-1])


def nan_in_the_weights():
    model = cnn()
    layer = nodes_of(model, "Conv")[0]
    change_weights(model, layer, lambda w: np.where(w == w.max(), np.nan, w))
    return model, named(layer)


def operator_without_a_rule():
    model, made = _after_first_relu(lambda x: x.op("ComplexAbs", domain="tensorflow"))
    model.opset_import.append(helper.make_opsetid("tensorflow", 1))
    return model, ["tensorflow." + named(*made)[0]]


def attribute_of_another_opset():
    model = cnn()
    node = nodes_of(model, "Relu")[0]
    node.attribute.append(helper.make_attribute("consumed_inputs", [0]))
    return model, named(node)


def shapes_that_do_not_fit():
    model = cnn()
    layer = nodes_of(model, "Gemm")[0]
    change_weights(model, layer, lambda weights: weights[:, 1:])
    return model, named(layer)


def copy_of(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


# The check that must fail, and the layout of the model's input.
FAULTS = {
    wrong_sign_in_the_first_layer: ("complex", "trailing"),
    wrong_sign_in_gauss_form: ("complex", "trailing"),
    wrong_sign_in_a_product_of_two_values: ("complex", "trailing"),
    lost_term: ("complex", "trailing"),
    wrong_sign_in_block_weights: ("complex", "halves"),
    wrong_sign_under_folded_batch_norm: ("complex", "halves"),
    real_part_read_twice: ("inputs", "trailing"),
    unconnected_input: ("inputs", "two-inputs"),
    zeroed_inner_imaginary_part: ("inputs", "two-inputs"),
    batch_norm_in_training_mode: ("batch", "trailing"),
    dropout_in_training_mode: ("rules", "trailing"),
    statistics_of_the_batch: ("batch", "trailing"),
    softmax_over_the_batch: ("batch", "trailing"),
    samples_out_of_order: ("batch", "trailing"),
    batch_size_baked_in: ("batch", "trailing"),
    pool_reads_one_channel: ("pools", "two-inputs"),
    logarithm_without_a_guard: ("finite", "trailing"),
    nan_in_the_weights: ("finite", "trailing"),
    operator_without_a_rule: ("rules", "trailing"),
    attribute_of_another_opset: ("format", "trailing"),
    shapes_that_do_not_fit: ("rules", "trailing"),
}
