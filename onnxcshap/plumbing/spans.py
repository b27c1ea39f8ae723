"""Cutting a count of examples into slices."""


def even_slices(count: int, most: int, multiple: int = 1) -> list[slice]:
    """Near-equal slices no longer than `most`, their number a `multiple` where it can be."""
    pieces = -(-count // max(most, 1))
    pieces = min(count, -(-pieces // multiple) * multiple)
    return [slice(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)]


def length(span: slice) -> int:
    return int(span.stop - span.start)
