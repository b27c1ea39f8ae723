"""Finds a kernel, a pointwise layer and a kernel that can run together on a strip of positions.

Winograd's form is such a chain. On a large image, the values between its links would otherwise be
most of what passes through main memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from onnxcshap.graph.index import Index
from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Axes
from onnxcshap.graph.stencil import Stencil
from onnxcshap.runtime.planning.kernels import Kernel
from onnxcshap.runtime.planning.memory import ARENA, Buffer, Place
from onnxcshap.runtime.planning.plan import Call, Operation, Strips

_FEWEST_POSITIONS = 24  # of a strip, so that it repays reading the weights
_FEWEST_STRIPS = 4


def _keeps_to_its_position(kernel: Kernel, buffer: Buffer, positions: int) -> bool:
    """Whether the kernel visits the buffer's positions in order, so a strip is a run of rows."""
    if kernel.rows % positions or not kernel.axes & Axes.SAMPLE:
        return False
    expected = Index.strided((positions, 1), (kernel.size // positions, 0))
    position = Index.strided((positions, 1), (buffer.size // positions, 0))
    for access, index in zip(kernel.accesses, kernel.indexes, strict=True):
        if access.place.buffer.axes not in (0, kernel.axes):
            return False
        elements = index.shifted(access.place.offset)
        if access.place.buffer is buffer and elements.through(position) != expected:
            return False
    return True


def _chain(call: Call, users: dict[Buffer, list[Operation]], room: int) -> Strips | None:
    layer = call.function
    if not isinstance(layer, Layer) or layer.stencil.taps > 1:
        return None
    positions, (x, y) = layer.stencil.outputs, call.buffers
    length = min(room * positions // (x.size + y.size), positions // _FEWEST_STRIPS)
    if length < _FEWEST_POSITIONS or not layer.stencil.is_pointwise:
        return None
    if call.places != (Place(x), Place(y)) or call.sizes != (x.size, y.size):
        return None
    before, after = users[x][0], users[y][-1]
    if {x.slot, y.slot} != {ARENA} or users[x] + users[y] != [before, call, call, after]:
        return None
    if not (isinstance(before, Kernel) and isinstance(after, Kernel) and before.axes == after.axes):
        return None
    stored = {before.accesses[i.access].place.buffer for i in before.code.stores}
    if stored != {x}:  # anything else would be written too late
        return None
    if not all(_keeps_to_its_position(*pair, positions) for pair in ((before, x), (after, y))):
        return None
    return Strips(before, call, after, positions, -(-positions // -(-positions // length)))


def in_strips(operations: Sequence[Operation], room: int) -> list[Operation]:
    """Each chain becomes one operation, whose inner values take at most `room` numbers."""
    users: dict[Buffer, list[Operation]] = defaultdict(list)
    for operation in operations:
        for buffer in dict.fromkeys(operation.buffers):
            users[buffer].append(operation)
    replaced: dict[Operation, list[Strips]] = {}
    for call in operations:
        chain = _chain(call, users, room) if isinstance(call, Call) else None
        if chain and not {chain.before, chain.after} & {*replaced}:
            layer = chain.call.function
            assert isinstance(layer, Layer)
            chain.call.function = Layer(Stencil.pointwise(1), layer.weights, layer.bias)
            replaced |= {chain.before: [], chain.call: [], chain.after: [chain]}
    return [new for operation in operations for new in replaced.get(operation, [operation])]
