"""Charts of the rows of metrics.jsonl."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from densenet_slim.utils.figures import create_figure

_MAX_POINTS = 500
History = Sequence[dict[str, Any]]


def plot_curves(histories: Mapping[str, History], metrics: Sequence[str], step: int | None = None) -> bytes | None:
    """Plots the losses, the validation `metrics` and the learning rate, or returns None if none is logged.

    Each panel has a line for each of the runs `histories`, and a dotted line at `step`.
    """
    logged = {key for history in histories.values() for row in history for key in row}
    keys = dict.fromkeys(["loss", "validation_loss", *(f"validation_{name}" for name in metrics), "learning_rate"])
    if not (panels := [key for key in keys if key in logged]):
        return None
    with create_figure(svg := io.BytesIO(), 11, 2.5, len(panels)) as all_axes:
        for axes, key in zip(all_axes, panels, strict=True):
            for index, (name, history) in enumerate(histories.items()):
                points = np.array([(row["step"], row[key]) for row in history if key in row], float)
                parts = np.array_split(points, min(len(points), _MAX_POINTS)) if len(points) else []
                steps, values = np.reshape([part.mean(0) for part in parts], (-1, 2)).T
                axes.plot(steps, values, color=f"C{index}", marker="." if len(steps) < 40 else None, label=name)
            if step:
                axes.axvline(step, color="0.5", linestyle=":")
            axes.set(title="Training loss" if key == "loss" else key.replace("_", " ").capitalize(), xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if len(histories) > 1:
            all_axes[0].legend()
    return svg.getvalue()
