"""The panels of each kind of plot. Each draws one channel of one sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

from onnxcshap.display.labels import printable
from onnxcshap.display.plots.sheet import Scale, colour_bar, shortened
from onnxcshap.display.plots.view import MAX_BARS, View
from onnxcshap.plumbing.arrays import Array

DECIBELS_SHOWN = 80
_PIXELS = 256  # a panel is always wider and taller than this
_MAX_POINTS = 4000
_MAX_RINGS = 8
_BLUE, _ORANGE = "#0072b2", "#e69f00"  # Okabe and Ito's
_PHASE_TICKS = [-np.pi, 0, np.pi], ["−π", "0", "π"]
_AXIS_NAMES = {"iq": "time (samples)", "spectrum": "frequency bin", "series": "position"}


@dataclass(frozen=True)
class Panel:
    title: str
    draw: Callable[[Axes], object]
    scale: Scale | None = None  # if it shows contributions by colour


def input_panels(view: View, plane: Array, label: str) -> list[Panel]:
    if view.kind == "bars":  # the bars' labels already show the input
        return []
    has_phase = np.iscomplexobj(plane) and bool(plane.imag.any())
    if view.kind in ("iq", "series"):
        return [Panel(label, partial(_signal, view, plane[0]))]
    level, unit = (abs(plane), "magnitude") if has_phase else (plane.real, "value")
    if view.in_decibels:
        level, unit = _decibels(abs(plane)), "magnitude (dB)"
    title = f"magnitude of {label}" if unit != "value" else label
    if view.kind == "spectrum":
        phase = Panel(f"phase of {label}", partial(_phase_points, view, plane[0]))
        return [Panel(title, partial(_line, view, level[0], unit))] + [phase] * has_phase
    grey = ScalarMappable(
        Normalize(level.min(), level.max()), "cividis" if view.in_decibels else "gray"
    )
    panels = [Panel(title, lambda axes: colour_bar(_image(view, level, grey, axes), grey, unit))]
    return panels + [Panel(f"phase of {label}", partial(_phase, view, plane))] * has_phase


def value_panels(view: View, plane: Array, values: Array, title: str, scale: Scale) -> list[Panel]:
    if view.kind == "bars":
        labels = _with_values(view.bar_labels(), plane[0])
        title = ", ".join(filter(None, [title, printable(view.name)]))
        return [Panel(title, partial(bars, values[0], labels, None, scale))]
    if view.kind in ("image", "spectrogram"):
        return [Panel(title, partial(_value_image, view, values, scale), scale)]
    panels = [Panel(title, partial(_stems, view, values[0], scale))]
    if view.kind == "iq" and np.iscomplexobj(plane):
        panels.append(Panel(title, partial(_constellation, plane[0], values[0], scale), scale))
    return panels


def bars(
    values: Array, labels: Sequence[str], errors: Array | None, scale: Scale, axes: Axes
) -> None:
    """If there are more features than fit, the largest are drawn."""
    kept = np.sort(np.argsort(-abs(values), kind="stable")[:MAX_BARS])
    places, lengths = np.arange(len(kept)), values[kept]
    spread = None if errors is None else errors[kept]
    colours = [tuple(colour) for colour in scale.to_rgba(lengths)]
    axes.barh(places, lengths, xerr=spread, color=colours, edgecolor="0.3", linewidth=0.4)
    axes.axvline(0, color="0.3", linewidth=0.8)
    names = [shortened(labels[number], 26) for number in kept]
    axes.set_yticks(places, names, size=7 if len(kept) < 16 else 5.5, parse_math=False)
    # Long names get their room from the panel's own cell.
    left, bottom, width, height = axes.get_position().bounds
    room = width * max(0, max(map(len, names)) - 9) / 38
    axes.set_position((left + room, bottom, 1.2 * width - room, height))
    limit = 1.05 * max(scale.limit, 0 if spread is None else (abs(lengths) + spread).max())
    cut = f", largest {len(kept)} of {len(values):,}" if len(kept) < len(values) else ""
    label = "contribution" + " ± standard error" * (spread is not None) + cut
    axes.set(xlabel=label, xlim=(-limit, limit), ylim=(len(kept) - 0.4, -0.6))


def magnitude_against_phase(magnitude: Array, phase: Array, scale: Scale, axes: Axes) -> None:
    kept = _strongest(abs(magnitude) + abs(phase))
    _points(axes, magnitude[kept], phase[kept], (magnitude + phase)[kept], scale, len(phase))
    axes.set(
        xlabel=f"by magnitude (sum {magnitude.sum():+.3g})",
        ylabel=f"by phase (sum {phase.sum():+.3g})",
    )


def _with_values(labels: Sequence[str], data: Array) -> list[str]:
    digits = ".2g" if np.iscomplexobj(data) else ".3g"
    return [f"{label} = {value:{digits}}" for label, value in zip(labels, data, strict=True)]


def _decibels(magnitude: Array) -> Array:
    floor = (float(magnitude.max()) or 1.0) * 10 ** (-DECIBELS_SHOWN / 20)
    return np.asarray(20 * np.log10(np.maximum(magnitude, floor, dtype=float)))


def _image(view: View, plane: Array, scale: ScalarMappable, axes: Axes) -> Axes:
    _, height, width = view.planes_shape
    is_spectrogram = view.kind == "spectrogram"
    is_thin = max(height, width) > 3 * min(height, width)
    edges = (-0.5, height - 0.5) if is_spectrogram else (height - 0.5, -0.5)
    axes.imshow(
        plane,
        cmap=scale.get_cmap(),
        clim=scale.get_clim(),
        origin="lower" if is_spectrogram else "upper",
        extent=(-0.5, width - 0.5, *edges),
        aspect="auto" if is_spectrogram or is_thin else "equal",
        interpolation="nearest" if max(plane.shape) <= _PIXELS else "antialiased",
    )
    axes.locator_params(integer=True)
    if is_spectrogram:
        axes.set(xlabel="frame", ylabel="frequency bin")
    return axes


def _value_image(view: View, values: Array, scale: Scale, axes: Axes) -> None:
    _image(view, _keep_peaks(_keep_peaks(values, 0), 1), scale, axes)
    rows, columns = np.nonzero(abs(values) > scale.limit / 2)
    # A point target is one pixel, and its panel would look empty.
    if max(values.shape) > _PIXELS // 2 and 0 < len(rows) <= _MAX_RINGS:
        axes.autoscale(False)
        colours = [tuple(colour) for colour in scale.to_rgba(values[rows, columns])]
        axes.scatter(columns, rows, 90, facecolors="none", edgecolors=colours, linewidths=0.8)


def _phase(view: View, plane: Array, axes: Axes) -> None:
    scale = ScalarMappable(Normalize(-np.pi, np.pi), "twilight")
    # Phases are thinned, because averaging across ±π would invent new ones. Zero has none.
    thinned = plane[tuple(slice(None, None, -(-length // _PIXELS)) for length in plane.shape)]
    _image(view, np.where(thinned == 0, np.nan, np.angle(thinned)), scale, axes)
    colour_bar(axes, scale, "phase (rad)").set_yticks(*_PHASE_TICKS)


def _phase_points(view: View, spectrum: Array, axes: Axes) -> None:
    kept = _strongest(abs(spectrum))
    axes.plot(kept, np.angle(spectrum[kept]), ".", markersize=2.5, color=_BLUE)
    axes.set(xlabel=_AXIS_NAMES[view.kind], ylabel="phase (rad)", xlim=_span(spectrum))
    axes.set_yticks(*_PHASE_TICKS)


def _signal(view: View, signal: Array, axes: Axes) -> None:
    if not np.iscomplexobj(signal):
        _line(view, signal, "value", axes)
        return
    _line(view, signal.real, "amplitude", axes, _BLUE, "I")
    _line(view, signal.imag, "amplitude", axes, _ORANGE, "Q")
    axes.legend(fontsize=7, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handlelength=1)


def _line(
    view: View, values: Array, unit: str, axes: Axes, colour: str = _BLUE, label: str = ""
) -> None:
    if len(values) <= 4 * _PIXELS:
        axes.plot(values, linewidth=0.8, color=colour, label=label)
    else:
        starts, lowest, highest = _envelope(values, 0)
        axes.fill_between(starts, lowest, highest, color=colour, alpha=0.12, linewidth=0)
        axes.plot(starts, lowest, linewidth=0.6, color=colour, label=label)
        axes.plot(starts, highest, linewidth=0.6, color=colour)
    axes.set(xlabel=_AXIS_NAMES[view.kind], ylabel=unit, xlim=_span(values))


def _stems(view: View, values: Array, scale: Scale, axes: Axes) -> None:
    starts, lowest, highest = _envelope(values, 0)
    width = float(np.clip(120 / len(starts), 1, 3))
    for ends, share in ((np.maximum(highest, 0), 0.8), (np.minimum(lowest, 0), -0.8)):
        colour = tuple(scale.to_rgba(np.array([share * scale.limit]))[0])
        axes.vlines(starts, 0, ends, colors=[colour], linewidth=width)
    axes.axhline(0, color="0.3", linewidth=0.5)
    limits = -1.05 * scale.limit, 1.05 * scale.limit
    axes.set(xlabel=_AXIS_NAMES[view.kind], ylabel="contribution", xlim=_span(values), ylim=limits)


def _span(values: Array) -> tuple[float, float]:
    return -0.02 * len(values) - 0.5, 1.02 * len(values) - 0.5


def _constellation(signal: Array, values: Array, scale: Scale, axes: Axes) -> None:
    kept = _strongest(abs(values))
    _points(axes, signal.real[kept], signal.imag[kept], values[kept], scale, len(values))
    axes.set(xlabel="I", ylabel="Q")


def _strongest(strengths: Array) -> Array:
    """In the order of drawing, so that the strongest lie on top."""
    return np.argsort(strengths, kind="stable")[-_MAX_POINTS:]


def _points(axes: Axes, x: Array, y: Array, values: Array, scale: Scale, count: int) -> None:
    for draw_axis in (axes.axhline, axes.axvline):
        draw_axis(0, color="0.75", linewidth=0.5, zorder=0)
    size = float(np.clip(2000 / len(x), 5, 22))
    axes.scatter(x, y, size, scale.to_rgba(values), edgecolors="0.45", linewidths=0.25)
    reach = 1.1 * max(abs(x).max(), abs(y).max()) or 1.0
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
    if len(x) < count:
        axes.text(
            0.02, 0.02, f"strongest {len(x):,} of {count:,}", size=6, transform=axes.transAxes
        )


def _envelope(values: Array, axis: int) -> tuple[Array, Array, Array]:
    """The start, the least and the greatest of each run that falls on one pixel."""
    starts = np.unique(np.linspace(0, values.shape[axis], _PIXELS, endpoint=False).astype(int))
    return (
        starts,
        np.minimum.reduceat(values, starts, axis),
        np.maximum.reduceat(values, starts, axis),
    )


def _keep_peaks(values: Array, axis: int) -> Array:
    """Left to itself, imshow would drop or average away a narrow peak."""
    _, lowest, highest = _envelope(values, axis)
    return np.where(highest >= -lowest, highest, lowest)
