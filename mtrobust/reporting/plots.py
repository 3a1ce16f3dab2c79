"""The report's figures, as inline SVG."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

__all__ = ["Line", "colour", "plot"]

_MAX_POINTS = 300


class Line(NamedTuple):
    run: int
    x: Sequence[float]
    y: Sequence[float | None]
    dashed: bool = False


def colour(run: int) -> str:
    return matplotlib.colors.to_hex(matplotlib.colormaps["tab10"](run % 10))


def plot(
    lines: Sequence[Line], x_label: str, log: bool = False, marks: bool = False, guide: float | None = None
) -> str:
    """No text of the user's goes in: the page puts names around the figure."""
    figure = Figure(figsize=(3.4, 2.3))
    figure.subplots_adjust(left=0.19, right=0.96, bottom=0.2, top=0.96)
    axes = figure.subplots()
    for line in lines:
        x, y = np.array(line.x, dtype=float), np.array(line.y, dtype=float)
        if len(x) > _MAX_POINTS:
            x, y = (np.array([part.mean() for part in np.array_split(values, _MAX_POINTS)]) for values in (x, y))
        style: dict[str, Any] = {
            "linestyle": "--" if line.dashed else "-",
            "marker": "o" if marks or len(x) == 1 else "",
            "markersize": 3,
        }
        axes.plot(x, np.where(y > 0, y, np.nan) if log else y, color=colour(line.run), linewidth=1.2, **style)
    if guide is not None:
        axes.axhline(guide, color="0.6", linewidth=0.8, zorder=0)
    if log and any(value is not None and value > 0 for line in lines for value in line.y):
        low, high = axes.dataLim.intervaly
        axes.set_yscale("log" if high > 20 * low else "linear")
    axes.set_xlabel(x_label, fontsize=8)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
