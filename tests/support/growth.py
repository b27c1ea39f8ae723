"""Seeded random graphs, which mix views, layers and formulas in ways that nobody would write."""

import numpy as np
from graphs import Graph

END = 2**31


class Growth:
    """Adds random nodes. A value is a tensor and its shape (channels, height, width)."""

    def __init__(self, seed, batch_axis=0, batch="batch"):
        """With None as the axis there is no batch, and the channels have that name or size."""
        self.rng, self.graph = np.random.default_rng(seed), Graph()
        self.shape = self.pick([(2, 4, 4), (4, 5, 2), (3, 3, 6), (16, 2, 3)])
        dims = list(self.shape)
        if batch_axis is None:
            dims[0] = batch or dims[0]
        else:
            dims.insert(batch_axis, batch)
        x = self.graph.input("x", dims[1:], dims[0])
        if batch_axis is None:
            x = x.op("Unsqueeze", [0])
        elif batch_axis:
            x = x.op("Transpose", perm=[batch_axis, *np.delete(range(4), batch_axis).tolist()])
        self.values = [(x, self.shape)]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def numbers(self, *shape):
        return self.rng.normal(size=shape)

    def unary(self, x, shape):
        return x.op(self.pick(["Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Sin", "Elu"])), shape

    def binary(self, x, shape):
        fitting = [
            v for v, s in self.values if all(a in (1, b) for a, b in zip(s, shape, strict=True))
        ]
        other = self.pick(
            [*fitting, self.numbers(shape[0], 1, 1), self.rng.integers(0, 2, shape[2]) * 1.0]
        )
        return x.op(self.pick(["Add", "Sub", "Mul", "Mul", "Max"]), other), shape

    def magnitude(self, x, shape):
        other = self.pick([v for v, s in self.values if s == shape])
        return (x * x + other * other + 0.1).op("Sqrt"), shape

    def view(self, x, shape):
        order = self.rng.permutation(3)
        moved = tuple(shape[axis] for axis in order)
        if self.rng.random() < 0.3:
            return x.op("Reshape", [-1, *moved]), moved
        return x.op("Transpose", perm=[0, *(order + 1).tolist()]), moved

    def along_axis(self, x, shape):
        axis, kind = (
            int(self.rng.integers(3)),
            self.pick(["slice", "gather", "pad", "concat", "reduce", "softmax"]),
        )
        length = shape[axis]
        if kind == "slice":
            start, step = self.rng.integers(length), self.pick([1, 2, -1])
            y = x.op("Slice", [start], [END * np.sign(step)], [axis + 1], [step])
            length = len(range(length)[start::step])
        elif kind == "gather":
            y, length = x.op("Gather", self.rng.integers(length, size=4), axis=axis + 1), 4
        elif kind == "pad":
            y = x.op("Pad", [1, 1], 0.5, [axis + 1], mode=self.pick(["constant", "edge"]))
            length += 2
        elif kind == "concat":
            other = self.pick([v for v, s in self.values if s == shape])
            y, length = x.op("Concat", other, axis=axis + 1), 2 * length
        elif kind == "reduce":
            y, length = x.op(self.pick(["ReduceMean", "ReduceMax", "ReduceMin"]), [axis + 1]), 1
        else:
            y = x.op("Softmax", axis=axis + 1)
        return y, (*shape[:axis], length, *shape[axis + 1 :])

    def window(self, x, shape):
        kernel, stride = self.pick([2, 3]), self.pick([1, 2])
        sizes = [(size + 2 - kernel) // stride + 1 for size in shape[1:]]
        options = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [1] * 4}
        if self.rng.random() < 0.4:
            return x.op(self.pick(["MaxPool", "AveragePool"]), **options), (shape[0], *sizes)
        groups, each = self.pick([1, 1, shape[0]]), self.pick([1, 2, 3])
        weights = self.numbers(groups * each, shape[0] // groups, kernel, kernel) / kernel
        return x.op("Conv", weights, group=groups, **options), (groups * each, *sizes)

    def product(self, x, shape):
        if self.rng.random() < 0.5:
            return x.op("MatMul", self.numbers(shape[2], 3) / 2), (*shape[:2], 3)
        turned = x.op("Tanh").op("Transpose", perm=[0, 1, 3, 2])
        return x.op("MatMul", turned) * 0.3, (shape[0], shape[1], shape[1])

    def ranked(self, x, shape):
        axis = int(self.rng.integers(3))
        count, largest = int(self.rng.integers(shape[axis])) + 1, int(self.rng.integers(2))
        keys = x + self.numbers(*shape)  # whose order does not hang on rounding
        best, places = keys.op("TopK", [count], results=2, axis=axis + 1, largest=largest)
        other = self.pick([v for v, s in self.values if s == shape])
        y = self.pick([best, other.op("GatherElements", places, axis=axis + 1)])
        return y, (*shape[:axis], count, *shape[axis + 1 :])

    def inverse(self, x, shape):
        gram = x.op("Tanh").op("MatMul", x.op("Tanh").op("Transpose", perm=[0, 1, 3, 2]))
        y = (gram + np.eye(shape[1])).op("Inverse", domain="com.microsoft")
        return self.pick([(y, (shape[0], shape[1], shape[1])), (y.op("MatMul", x), shape)])

    def sampled(self, x, shape):
        weights = self.numbers(np.prod(shape), 12) / np.sqrt(np.prod(shape))
        grid = x.op("Flatten").op("MatMul", weights).op("Sin")
        if self.rng.random() < 0.3:
            boxes = grid.op("Reshape", [-1, 3, 4]).op("ReduceSum", [1], keepdims=0) + [0.0, 0, 3, 3]
            options = {"output_height": 2, "output_width": 3, "sampling_ratio": 2}
            return x.op("RoiAlign", boxes, [0], **options), (shape[0], 2, 3)
        options = {"padding_mode": self.pick(["zeros", "border", "reflection"])}
        y = x.op("GridSample", grid.op("Reshape", [-1, 2, 3, 2]) * 1.2, **options)
        return y, (shape[0], 2, 3)

    def tabular(self, x, shape):
        rows, width = x.op("Reshape", [-1, shape[2]]), shape[2]
        scale, offset = self.numbers(2, width).tolist()
        rows = rows.op("Scaler", scale=scale, offset=offset, domain="ai.onnx.ml")
        if self.rng.random() < 0.5:
            rows = rows.op("Normalizer", norm=self.pick(["L1", "L2"]), domain="ai.onnx.ml")
        weights = {"coefficients": self.numbers(2 * width).tolist(), "intercepts": [0.1, 0.2]}
        rows = rows.op("LinearRegressor", targets=2, domain="ai.onnx.ml", **weights)
        return rows.op("Reshape", [-1, *shape[:2], 2]), (*shape[:2], 2)

    def model(self, steps, is_unusual=False):
        """An unusual one also ranks, inverts and samples, and has operators of ai.onnx.ml."""
        kinds = [self.unary, self.binary, self.along_axis] * 2
        kinds += [self.magnitude, self.view, self.window, self.product]
        kinds += [self.ranked, self.inverse, self.sampled, self.tabular] * 2 * is_unusual
        for _ in range(steps):
            small = [value for value in self.values if np.prod(value[1]) < 400]
            self.values.append(self.pick(kinds)(*self.pick(small[-3:])))
        ends = [
            x.op("Flatten").op("MatMul", self.numbers(np.prod(s), 2)) for x, s in self.values[-3:]
        ]
        return self.graph.model(self.graph.op("Sum", *ends), [2])
