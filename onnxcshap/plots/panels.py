"""One sample of one input, drawn as bars, a series or an image, as its shape suggests."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable

from onnxcshap.data.numpy_files import Array

MAX_BARS = 24
MAX_CHANNELS = 4


class Bars:
    """A few features, each with a bar."""

    remark = ""

    def arrange(self, features: Array) -> Array:
        return features.ravel()

    def draw_input(self, axes: Axes, data: Array) -> None:
        self._draw(axes, data.ravel(), "0.55")

    def draw_values(self, axes: Axes, values: Array, scale: ScalarMappable) -> None:
        self._draw(axes, values, [tuple(colour) for colour in scale.to_rgba(values)])
        low, high = scale.get_clim()
        axes.set_xlim(1.05 * low, 1.05 * high)

    def _draw(self, axes: Axes, lengths: Array, colours: str | list[tuple[float, ...]]) -> None:
        axes.barh(range(len(lengths)), lengths, color=colours, edgecolor="0.3", linewidth=0.4)
        axes.axvline(0, color="0.3", linewidth=0.8)
        axes.set(ylabel="feature", ylim=(len(lengths) - 0.4, -0.6))
        axes.locator_params("y", integer=True, min_n_ticks=1)


class Series:
    """A few channels along one long axis: lines for the input, and a strip for each channel."""

    remark = ""

    def arrange(self, features: Array) -> Array:
        rows = np.atleast_2d(features.squeeze())
        return rows if rows.shape[0] <= rows.shape[1] else rows.T

    def draw_input(self, axes: Axes, data: Array) -> None:
        rows = self.arrange(data)
        axes.plot(rows.T, linewidth=0.8, label=[f"channel {k}" for k in range(len(rows))])
        axes.set(xlabel="position", xlim=(-0.5, rows.shape[1] - 0.5))
        if len(rows) > 1:
            axes.legend(fontsize="x-small", loc="upper right")

    def draw_values(self, axes: Axes, values: Array, scale: ScalarMappable) -> None:
        # Left to itself, imshow would drop or average away a narrow peak in a long series.
        axes.imshow(
            _keep_peaks(values, columns=256),
            cmap=scale.get_cmap(),
            clim=scale.get_clim(),
            aspect="auto",
            interpolation="nearest",
            extent=(-0.5, values.shape[1] - 0.5, len(values) - 0.5, -0.5),
        )
        axes.set(xlabel="position", yticks=[])
        if len(values) > 1:
            axes.set(ylabel="channel", yticks=range(len(values)))


class Image:
    """Two axes of space. Contributions add up, so channels and any further axes are summed."""

    def __init__(self, shape: Sequence[int]) -> None:
        self._channels_last = len(shape) > 2 and (
            shape[-1] <= MAX_CHANNELS < shape[-3] or shape[-3] == shape[-2] != shape[-1]
        )
        channels = len(self._planes(np.broadcast_to(0, shape)))
        self.remark = f"sum of {channels} channels" if channels > 1 else ""

    def arrange(self, features: Array) -> Array:
        summed: Array = self._planes(features).sum(axis=0)
        return summed

    def draw_input(self, axes: Axes, data: Array) -> None:
        self._draw(axes, self.arrange(data), ScalarMappable(cmap="gray"))

    def draw_values(self, axes: Axes, values: Array, scale: ScalarMappable) -> None:
        self._draw(axes, values, scale)

    def _planes(self, features: Array) -> Array:
        planes = features.squeeze()
        if self._channels_last:
            planes = np.moveaxis(planes, -1, 0)
        return planes.reshape(-1, *planes.shape[-2:])

    def _draw(self, axes: Axes, plane: Array, scale: ScalarMappable) -> None:
        is_thin = max(plane.shape) > 3 * min(plane.shape)
        aspect: Literal["auto", "equal"] = "auto" if is_thin else "equal"
        axes.imshow(plane, cmap=scale.get_cmap(), clim=scale.get_clim(), aspect=aspect)
        axes.locator_params(integer=True)


Panel = Bars | Series | Image


def panel_for(feature_shape: Sequence[int]) -> Panel:
    shape = [length for length in feature_shape if length != 1]
    if len(shape) < 2:
        return Bars() if np.prod(shape) <= MAX_BARS else Series()
    if len(shape) == 2 and min(shape) <= MAX_CHANNELS and max(shape) > MAX_BARS:
        return Series()
    return Image(shape)


def _keep_peaks(rows: Array, columns: int) -> Array:
    """Shorten rows to at most `columns`, keeping the value of largest magnitude in each run."""
    starts = np.unique(np.linspace(0, rows.shape[1], columns, endpoint=False).astype(int))
    highest = np.maximum.reduceat(rows, starts, axis=1)
    lowest = np.minimum.reduceat(rows, starts, axis=1)
    return np.where(highest >= -lowest, highest, lowest)
