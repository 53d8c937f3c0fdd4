"""Figures. They use no pyplot, and so no display and no global state."""

import io
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from numpy.typing import ArrayLike

from rcnn.evaluation.recall import BOX_COUNTS, Coverage
from rcnn.evaluation.voc import Curve
from rcnn.solvers.svm import MiningRound

RECALLS = np.linspace(0, 1, 101)
_LINE_STYLES = ("-", "--", ":", "-.")
_MAX_LEGEND = 20


def _plain(text: str) -> str:
    """Matplotlib reads $…$ as mathematics, and leaves a label that starts with _ out of the legend."""
    return " " + text.replace("$", r"\$")


def _axes(x_label: str, y_label: str, height: float = 3.4, width: float = 5) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    return figure, axes


def render(figure: Figure, format: str = "png") -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(content, format=format, dpi=130)
    return content.getvalue()


def precision_recall(curves: Mapping[str, Curve]) -> Figure:
    named = len(curves) <= _MAX_LEGEND
    figure, axes = _axes("recall", "precision", 3.4 + 0.06 * len(curves) * named)
    for index, (name, curve) in enumerate(curves.items()):
        axes.plot(RECALLS, curve.precision_at(RECALLS), _LINE_STYLES[index // 10 % 4], label=_plain(name), lw=1.3)
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    if named:
        figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure


def proposal_recall(coverage: Coverage, most: int) -> Figure:
    figure, axes = _axes("proposals per image", "")
    counts = [count for count in BOX_COUNTS if count < most]
    for name, measure in {"recall at IoU 0.5": coverage.recall, "MABO": coverage.mabo}.items():
        axes.plot([*counts, most], [*map(measure, counts), measure()], "o-", label=name)
    axes.set(xscale="log", ylim=(0, 1.02))
    axes.legend(frameon=False)
    return figure


def mining(rounds: Sequence[MiningRound]) -> Figure:
    figure, axes = _axes("images scanned in each round", "objective, summed over classes")
    axes.plot([progress.objective for progress in rounds], "o-")
    axes.set_xticks(range(len(rounds)), [str(progress.images) for progress in rounds])
    axes.set_ylim(bottom=0)
    return figure


def bars(labels: Sequence[str], series: Mapping[str, Sequence[float]], unit: str, width: float = 5) -> Figure:
    """Draw a group of horizontal bars for each label."""
    figure, axes = _axes(unit, "", 1.3 + 0.22 * len(labels) * len(series), width)
    thickness = 0.8 / len(series)
    for index, (name, values) in enumerate(series.items()):
        group = axes.barh(np.arange(len(labels)) + index * thickness, values, thickness, label=name)
        axes.bar_label(group, fmt="%.3g", padding=2, fontsize=8)
    axes.set_yticks(np.arange(len(labels)) + 0.4 - thickness / 2, list(map(_plain, labels)))
    axes.invert_yaxis()
    axes.margins(x=0.12)
    if len(series) > 1:
        figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure


def show_boxes(axes: Axes, image: np.ndarray, boxes: ArrayLike = (), title: str = "", colour: str = "white") -> None:
    """Show an image, with the outlines of `[N, 4]` boxes."""
    axes.imshow(image)
    axes.set(title=title, xticks=[], yticks=[])
    for x1, y1, x2, y2 in np.asarray(boxes):
        axes.add_patch(Rectangle((x1 - 0.5, y1 - 0.5), x2 - x1, y2 - y1, fill=False, color=colour, linewidth=1))
