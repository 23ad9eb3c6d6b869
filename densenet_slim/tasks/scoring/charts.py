"""The charts of the tasks' report sections, as SVG."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from densenet_slim.tasks.scoring import statistics
from densenet_slim.utils import text
from densenet_slim.utils.figures import create_figure

_MAX_NAME_LENGTH = 22
_MAX_POINTS = 3000


def plot_confusion_matrix(counts: np.ndarray, totals: np.ndarray, names: Sequence[str]) -> bytes:
    """Plots `counts` [true, predicted]. A cell is shaded by its fraction of `totals`, the row's image count."""
    intensities = np.sqrt(counts / np.maximum(totals, 1)[:, None])  # the root keeps rare confusions visible
    ticks, names = np.arange(len(names)) + 0.5, [text.truncate_text(name, _MAX_NAME_LENGTH) for name in names]
    with create_figure(svg := io.BytesIO(), 6.6, 3.4 + 0.14 * len(names)) as (axes,):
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


def plot_ranking_curves(
    probabilities: np.ndarray, labels: np.ndarray, names: Sequence[str] = (), point: Sequence[float | None] = ()
) -> bytes:
    """Plots the ROC and the precision-recall curve of each column of `probabilities` and `labels`, [N, classes].

    `point` is a false positive rate, a recall and a precision to mark.
    """
    from sklearn import metrics

    with create_figure(svg := io.BytesIO(), *((6.6, 3.6) if names else (4.8, 2.4)), panels=2) as (
        roc,
        precision_recall,
    ):
        for truth, scores in zip(labels.T, probabilities.T, strict=True):
            pair = truth[truth >= 0], scores[truth >= 0]
            roc.plot(*metrics.roc_curve(*pair)[:2])
            precisions, recalls, _ = metrics.precision_recall_curve(*pair, drop_intermediate=True)
            precision_recall.plot(recalls, precisions, drawstyle="steps-post")
        if names:
            legend_names = [" " + text.truncate_text(name, _MAX_NAME_LENGTH) for name in names]
            roc.legend(list(roc.lines), legend_names, loc="lower right", fontsize=7)
        for axes, position in zip((roc, precision_recall), (point[:2], point[1:]), strict=True) if point else ():
            axes.scatter(*np.array(position, float), color="C1", clip_on=False, zorder=3)
        roc.plot([0, 1], [0, 1], color="0.6", linestyle=":")
        _format_unit_axes(roc, "false positive rate", "recall")
        _format_unit_axes(precision_recall, "recall", "precision")
    return svg.getvalue()


def plot_reliability(probabilities: np.ndarray, outcomes: np.ndarray) -> bytes:
    """Plots binary `outcomes` against their `probabilities`, with a marker for each bin that grows with its count."""
    _, bins, sizes = np.unique(statistics.assign_bins(probabilities), return_inverse=True, return_counts=True)
    with create_figure(svg := io.BytesIO(), 4.2, 2.6) as (axes,):
        x, y = (np.bincount(bins, values) / sizes for values in (probabilities, outcomes))
        axes.scatter(x, y, s=8 + 160 * sizes / sizes.max(initial=1), clip_on=False, zorder=3)
        axes.plot([0, 1], [0, 1], color="0.6", linestyle=":")
        _format_unit_axes(axes, "predicted probability", "observed frequency")
    return svg.getvalue()


def plot_scatter(truth: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> bytes:
    """Plots `predicted` against `truth`, both [N, len(names)], with a panel for each target."""
    with create_figure(svg := io.BytesIO(), 3.4 + 2.2 * len(names), 4, len(names)) as all_axes:
        for axes, x, y, name in zip(all_axes, truth.T, predicted.T, names, strict=True):
            _plot_points(axes, x, y, name, "true", "predicted")
            axes.axline((float(np.nanmean(x)),) * 2, slope=1, color="0.5", linestyle=":")  # type: ignore[arg-type]
    return svg.getvalue()


def plot_bland_altman(truth: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> bytes:
    """Plots the differences against the means, with the limits of agreement. Arguments are those of `plot_scatter`."""
    with create_figure(svg := io.BytesIO(), 2.2 + 2.2 * len(names), 4, len(names)) as all_axes:
        for axes, x, y, name in zip(all_axes, truth.T, predicted.T, names, strict=True):
            _plot_points(axes, (x + y) / 2, y - x, name, "mean of predicted and true", "predicted less true")
            for deviations, style in ((0, "-"), (-1.96, ":"), (1.96, ":")):
                axes.axhline(np.nanmean(y - x) + deviations * np.nanstd(y - x), color="C1", linestyle=style)
    return svg.getvalue()


def _plot_points(axes: Axes, x: np.ndarray, y: np.ndarray, name: str, x_label: str, y_label: str) -> None:
    step = -(-len(x) // _MAX_POINTS)
    axes.scatter(x[::step], y[::step], s=10, alpha=0.6, linewidths=0)
    axes.set(title=text.truncate_text(name, _MAX_NAME_LENGTH), xlabel=x_label, ylabel=y_label)


def _format_unit_axes(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(-0.01, 1.01), ylim=(-0.01, 1.01))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
