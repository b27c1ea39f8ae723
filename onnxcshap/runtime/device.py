"""What a back end provides."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Node
from onnxcshap.graph.routines import Routine
from onnxcshap.runtime.planning.kernels import Code, Kernel
from onnxcshap.runtime.planning.memory import Counts

T = TypeVar("T")
U = TypeVar("U")

# Runs a stretch of a program, given the array in each slot and whether threads may share it.
Stretch = Callable[[Sequence[Any], bool], None]


@dataclass(frozen=True)
class Launch:
    """A compiled function over `units` independent units of work."""

    function: Any
    arguments: Any  # int64, on the device
    units: int
    unit_size: int  # elements
    work: int
    tables: tuple[Any, ...] = ()  # what the arguments point to


@dataclass
class Turn:
    """Of a loop that the device replays. It is known only while the loop runs."""

    address: int  # of its copy on the device
    number: int = 0

    def __int__(self) -> int:
        return self.number


Item = tuple[Launch, int | Turn] | Stretch  # a launch at its turn, or a call of the array library


@dataclass(frozen=True)
class Operand:
    """Where a layer reads or writes. Offset and step are in bytes, and strides in elements."""

    slot: int
    offset: int
    step: int
    stride: int  # from one example to the next
    strides: tuple[int, int, int] = (0, 0, 0)  # along each batch axis; 0 where it has none


@dataclass(frozen=True)
class StripSizes:
    examples: int
    positions: int  # of an example
    length: int  # of a strip
    input_bytes: int  # of the layer, at one position
    output_bytes: int


@dataclass
class Workload:
    """What decides a layer's best form.

    About `examples` run at once. A form that needs more weights takes from `spare_bytes`. If that
    is None, equal patches must give equal results to the last bit: a pool's ties depend on it.
    """

    dtype: np.dtype[Any]
    examples: int
    spare_bytes: int | None


class Device:
    name: str
    xp: Any  # NumPy, or CuPy
    threads = 1
    tile_bytes: int  # the working memory at which a tile runs best
    cache_bytes = 2**62  # of values, past which a tile runs its light layers in slices
    strip_bytes = 0  # that a thread has for a strip of a chain
    tile_examples: int  # about how many share a tile, where there are enough
    tf32 = False  # whether float32 layers round their operands to 10 bits

    def memory_limit(self) -> int:
        """In bytes, where the user sets none."""
        return 2**31

    def lanes(self, dtype: np.dtype[Any]) -> int:
        """How many consecutive elements a kernel likes to read at once."""
        raise NotImplementedError

    def layer_form(self, x: Node, layer: Layer, workload: Workload) -> Node:
        """The layer, in the form that this device runs best."""
        raise NotImplementedError

    def compile(self, code: Code, dtype: np.dtype[Any]) -> Any:
        raise NotImplementedError

    def draft(self, codes: Sequence[Code], dtype: np.dtype[Any]) -> dict[Code, Any]:
        """For those that it would take long to compile: slower functions with the same results."""
        return {}

    def shaped(
        self, kernel: Kernel, dtype: np.dtype[Any], operands: Iterable[Operand], counts: Counts
    ) -> Launch | None:
        """A launch of code for this kernel's own shape, if the device has that and it pays."""
        return None

    def compile_layer(
        self, layer: Layer, dtype: np.dtype[Any]
    ) -> Callable[[Operand, Operand, int], Launch]:
        """Gives the launch for an input, an output and a number of examples."""
        raise NotImplementedError

    def compile_routine(
        self, routine: Routine, dtype: np.dtype[Any]
    ) -> Callable[[Sequence[Operand], Counts], Launch] | None:
        """Gives the launch for the arguments and the result, or None to use the array library."""
        return None

    def in_strips(self, links: Sequence[Launch], sizes: StripSizes) -> Launch:
        """One launch for a chain's kernel, layer and kernel, if the device has `strip_bytes`."""
        raise NotImplementedError

    def repeated(self, launches: Sequence[Launch], turns: range) -> Launch | None:
        """One launch for all the turns of a loop, if the device has one and it pays."""
        return None

    def replayed(
        self, body: Callable[[int | Turn], Iterable[Item]], turns: range
    ) -> Stretch | None:
        """Runs one body for all the turns of a loop, if the device can and it pays."""
        return None

    def stretch(self, launches: Sequence[tuple[Launch, int]]) -> Stretch:
        """Runs these launches in order, each at its turn of a loop."""
        raise NotImplementedError

    def empty(self, size: int, dtype: Any) -> Any:
        return self.xp.empty(size, dtype)

    def address(self, array: Any) -> int:
        raise NotImplementedError

    def map(self, function: Callable[[T], U], items: Iterable[T]) -> list[U]:
        return [function(item) for item in items]

    def active(self) -> AbstractContextManager[None]:
        """Wraps all work on the device."""
        return nullcontext()
