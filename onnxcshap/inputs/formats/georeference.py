"""Where a raster's pixels lie on the ground."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Georeference:
    """Rows and columns count from the outer corner of the first pixel, whose centre is 0.5, 0.5.

    Attributes:
        crs: the coordinate system as WKT, or "" if the file names none.
        transform: (a, b, c, d, e, f) of x = a column + b row + c and y = d column + e row + f.
        points: (row, column, x, y, z) of each tie point, in a file that has no transform.
    """

    crs: str
    transform: tuple[float, ...] = ()
    points: tuple[tuple[float, ...], ...] = ()

    def __post_init__(self) -> None:  # JSON gives lists back
        object.__setattr__(self, "transform", tuple(self.transform))
        object.__setattr__(self, "points", tuple(map(tuple, self.points)))

    def coarser(self, row0: float, column0: float, stride: float) -> Georeference:
        """For a grid whose cells are `stride` pixels wide, with its outer corner at this place."""
        transform: list[float] = []
        for across, down, origin in filter(None, (self.transform[:3], self.transform[3:])):
            transform += [across * stride, down * stride, origin + across * column0 + down * row0]
        points = tuple(
            ((row - row0) / stride, (column - column0) / stride, *ground)
            for row, column, *ground in self.points
        )
        return replace(self, transform=tuple(transform), points=points)
