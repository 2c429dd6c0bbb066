"""Pictures, in any format that matplotlib writes. They need the extra `plot`."""

import math
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.collections import PatchCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from npuasync import Placement
from npuasync._text import as_text

# Names come from the model, and are no formulas.
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none"}
_DEVICE_COLOUR = "#7fc8a9"
_CPU_COLOURS = ["#f4a261", "#e9c46a", "#e5989b", "#b8a1d9", "#c9c9c9"]
_MOST_LABELLED = 600


@matplotlib.rc_context(_STYLE)
def draw_placement(placement: Placement, title: str, path: Path) -> None:
    """A tile for each node, in run order. Those on the CPU have a colour for each reason."""
    nodes = [(part.device, node) for part in placement for node in part.nodes]
    reasons = [it for it, _ in Counter(n.reason for _, n in nodes if n.reason).most_common()]
    shades = dict(zip(reasons, _CPU_COLOURS[:-1], strict=False))
    legend, tiles = {}, []
    columns = 10 if len(nodes) <= _MOST_LABELLED else math.ceil(len(nodes) ** 0.5)
    rows = max(math.ceil(len(nodes) / columns), 1)
    figure = Figure(figsize=(12, min(0.3 * rows, 18) + 2), layout="constrained")
    axes = figure.add_subplot(title=as_text(title), xlim=(0, columns), ylim=(rows, 0))
    axes.set_axis_off()
    for index, (device, node) in enumerate(nodes):
        colour = shades.get(node.reason, _CPU_COLOURS[-1]) if node.reason else _DEVICE_COLOUR
        why = node.reason if node.reason in shades else "other reasons"
        legend[colour] = textwrap.shorten(f"cpu: {why}", 150) if node.reason else device
        row, column = divmod(index, columns)
        tiles.append(Rectangle((column, row), 0.96, 0.9, color=colour))
        if len(nodes) <= _MOST_LABELLED:
            axes.text(
                column + 0.48, row + 0.5, as_text(node.op)[:20], size=7, ha="center", va="center"
            )
    axes.add_collection(PatchCollection(tiles, match_original=bool(tiles)))
    handles = [Patch(color=colour, label=as_text(text)) for colour, text in legend.items()]
    figure.legend(handles=handles, loc="outside lower left", frameon=False)
    figure.savefig(path)


@matplotlib.rc_context(_STYLE)
def draw_curves(
    curves: Mapping[str, Sequence[tuple[float, float]]], title: str, path: Path
) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.add_subplot(title=as_text(title), xlabel="requests a second", ylabel="p99, ms")
    for label, points in curves.items():
        axes.plot(*zip(*points, strict=True), ".-", label=as_text(label))
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.legend()
    figure.savefig(path)
