"""The report's charts, as SVG. Labels remain text elements, so that the browser's fonts render any script."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from densenet_slim.tasks.scoring import metrics
from densenet_slim.utils import text

_MAX_POINTS = 500
_MAX_NAME_LENGTH = 22
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "densenet-slim",  # makes the output deterministic
    "text.parse_math": False,  # a class may have $ in its name
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "legend.frameon": False,
}
_CURVES = {
    "Loss": {"loss": "training", "validation_loss": "validation"},
    "Validation accuracy": {"validation_accuracy": "validation"},
    "Validation AUROC": {"validation_auroc": "validation"},
    "Learning rate": {"learning_rate": "training"},
}
_COMPARED_CURVES = {
    "loss": "Training loss",
    "validation_loss": "Validation loss",
    "validation_accuracy": "Validation accuracy",
    "validation_auroc": "Validation AUROC",
    "learning_rate": "Learning rate",
}


@contextlib.contextmanager
def _create_figure(svg: io.BytesIO, width: float, height: float, panels: int = 1) -> Iterator[list[Axes]]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((width, height), layout="constrained")
        yield list(figure.subplots(1, panels, squeeze=False)[0])
        figure.savefig(svg, format="svg", metadata={"Date": None})


def plot_training_curves(history: Sequence[dict[str, Any]], step: int | None) -> bytes | None:
    """Plots the rows of metrics.jsonl, with a dotted line at `step`. Returns None if there is nothing to plot."""
    logged = {key for row in history for key in row}
    panels = {title: lines for title, lines in _CURVES.items() if logged & set(lines)}
    if not panels:
        return None
    with _create_figure(svg := io.BytesIO(), 11, 2.4, len(panels)) as all_axes:
        for axes, (title, lines) in zip(all_axes, panels.items(), strict=True):
            for key, kind in lines.items():
                if points := [(row["step"], row[key]) for row in history if key in row]:
                    steps, values = _downsample_points(points)
                    color, marker = "C0" if kind == "training" else "C1", "." if len(steps) < 40 else None
                    axes.plot(steps, values, color=color, marker=marker, label=kind)
            if step:
                axes.axvline(step, color="0.5", linestyle=":")
            if len(lines) > 1:
                axes.legend()
            axes.set(title=title, xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return svg.getvalue()


def plot_compared_curves(histories: Sequence[Sequence[dict[str, Any]]], names: Sequence[str]) -> bytes | None:
    """Plots a panel for each logged value, with a line for each of the runs `names`. Returns None if there are none."""
    keys = [key for key in _COMPARED_CURVES if any(key in row for history in histories for row in history)]
    if not keys:
        return None
    with _create_figure(svg := io.BytesIO(), 11, 2.8, len(keys)) as all_axes:
        for axes, key in zip(all_axes, keys, strict=True):
            for index, (history, name) in enumerate(zip(histories, names, strict=True)):
                points = [(row["step"], row[key]) for row in history if key in row]
                steps, values = _downsample_points(points) if points else ([], [])
                axes.plot(steps, values, color=f"C{index}", marker="." if len(steps) < 40 else None, label=name)
            axes.set(title=_COMPARED_CURVES[key], xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        all_axes[0].legend()
    return svg.getvalue()


def _downsample_points(points: Sequence[tuple[float, float]]) -> np.ndarray:
    parts = np.array_split(np.array(points, float), min(len(points), _MAX_POINTS))
    return np.transpose([part.mean(0) for part in parts])


def plot_confusion_matrix(counts: np.ndarray, totals: np.ndarray, names: Sequence[str]) -> bytes:
    """Plots `counts` [true, predicted]. A cell is shaded by its fraction of `totals`, the row's image count."""
    intensities = np.sqrt(counts / np.maximum(totals, 1)[:, None])  # the root keeps rare confusions visible
    ticks, names = np.arange(len(names)) + 0.5, [text.truncate_text(name, _MAX_NAME_LENGTH) for name in names]
    with _create_figure(svg := io.BytesIO(), 6.6, 3.4 + 0.14 * len(names)) as (axes,):
        axes.pcolormesh(intensities, cmap="Blues", vmin=0, vmax=1, edgecolors="white", linewidth=0.5)
        for row, column in np.argwhere(counts):
            color, size = "white" if intensities[row, column] > 0.6 else "black", 9 if len(names) <= 12 else 7
            axes.text(ticks[column], ticks[row], counts[row, column], ha="center", va="center", c=color, size=size)
        axes.set_xticks(ticks, names, rotation=40, ha="right", rotation_mode="anchor")
        axes.set_yticks(ticks, names)
        axes.set(xlabel="predicted", ylabel="true", ylim=(len(names), 0))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    return svg.getvalue()


def plot_roc_curves(probabilities: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> bytes:
    """Plots one ROC curve for each column of `probabilities` and `labels`, [N, len(names)]."""
    with _create_figure(svg := io.BytesIO(), 6.6, 4.4) as (axes,):
        lines = [
            axes.plot(*metrics.compute_roc_curve(*pair))[0] for pair in metrics.iterate_unmasked(probabilities, labels)
        ]
        axes.legend(lines, [" " + text.truncate_text(name, _MAX_NAME_LENGTH) for name in names], loc="lower right")
        _format_unit_axes(axes, "false positive rate", "recall")
    return svg.getvalue()


def plot_operating_point(probabilities: np.ndarray, labels: np.ndarray, point: tuple[float, float]) -> bytes:
    """Plots the ROC curve of `probabilities` and binary `labels`, [N], with a marker at `point`."""
    with _create_figure(svg := io.BytesIO(), 4.2, 2.6) as (axes,):
        axes.plot(*metrics.compute_roc_curve(labels, probabilities))
        axes.scatter(*point, color="C1", clip_on=False, zorder=3)
        _format_unit_axes(axes, "1 - specificity", "sensitivity")
    return svg.getvalue()


def plot_reliability(calibration: metrics.Calibration) -> bytes:
    """Plots a marker for each calibration bin, with an area that grows with its count."""
    with _create_figure(svg := io.BytesIO(), 4.2, 2.6) as (axes,):
        areas = 8 + 160 * calibration.size / calibration.size.max(initial=1)
        axes.scatter(calibration.probability, calibration.frequency, areas, clip_on=False, zorder=3)
        _format_unit_axes(axes, "predicted probability", "observed frequency")
    return svg.getvalue()


def _format_unit_axes(axes: Axes, x_label: str, y_label: str) -> None:
    axes.plot([0, 1], [0, 1], color="0.6", linestyle=":")
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(-0.01, 1.01), ylim=(-0.01, 1.01))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
