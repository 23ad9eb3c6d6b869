"""Matplotlib figures as SVG. Labels remain text elements, so that the browser's fonts render any script."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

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


@contextlib.contextmanager
def create_figure(svg: io.BytesIO, width: float, height: float, panels: int = 1) -> Iterator[list[Axes]]:
    """Yields the axes of `panels` side by side, and then writes the figure to `svg`. Sizes are in inches."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((width, height), layout="constrained")
        yield list(figure.subplots(1, panels, squeeze=False)[0])
        figure.savefig(svg, format="svg", metadata={"Date": None})
