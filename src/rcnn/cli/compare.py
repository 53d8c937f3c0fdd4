"""rcnn compare."""

from collections.abc import Sequence
from pathlib import Path

from rcnn.errors import RcnnError
from rcnn.outputs import Outputs
from rcnn.reports.comparison import Comparison, find_runs


def compare(runs: Sequence[Path], csv: Path | None, plot: Path | None, *, with_paper: bool) -> None:
    if plot and plot.suffix not in (".png", ".svg", ".pdf"):
        raise RcnnError(f"{plot}: a plot's name must end in .png, .svg or .pdf")
    outputs = Outputs("compare")
    outputs.check([path for path in (csv, plot) if path])
    comparison = Comparison(find_runs(runs), with_paper)
    comparison.print()
    if csv:
        with outputs.writing(csv):
            comparison.write_csv(csv)
    if plot:
        with outputs.writing(plot):
            comparison.write_plot(plot)
