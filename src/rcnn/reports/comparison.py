"""Several runs side by side: the settings that differ, and the scores."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rcnn.data.text import read_json
from rcnn.errors import RcnnError
from rcnn.files import csv_rows, write_bytes
from rcnn.reports import plots
from rcnn.training.assessment import RUN_FORMAT
from rcnn.training.run_folder import read_config, shaping_settings

# Girshick et al.'s mAP on VOC 2007 test with AlexNet, by (fine-tuned, layer, classifier): without regression, with.
PAPER: dict[tuple[bool, str, str], tuple[float, float | None]] = {
    (False, "pool5", "svm"): (0.442, None),
    (False, "fc6", "svm"): (0.462, None),
    (False, "fc7", "svm"): (0.447, None),
    (True, "pool5", "svm"): (0.473, None),
    (True, "fc6", "svm"): (0.531, None),
    (True, "fc7", "svm"): (0.542, 0.585),
    (True, "fc7", "softmax"): (0.509, None),
}


@dataclass
class _Metrics:
    format: int
    map: float | None
    map_without_regression: float | None
    val: dict[str, Any]


@dataclass
class _Analysis:
    resampled_map: list[float] = field(default_factory=list)


@dataclass
class _Splits:
    test: list[str | int]


def _margin(resampled: Sequence[float] | np.ndarray) -> float | None:
    return float(1.96 * np.std(resampled)) if len(resampled) else None


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: dict[str, Any]
    metrics: _Metrics
    resampled_map: list[float]
    test_ids: list[str | int]

    @staticmethod
    def read(folder: Path) -> "Run":
        metrics, analysis = read_json(folder / "metrics.json", _Metrics), folder / "analysis.json"
        if metrics.format > RUN_FORMAT:
            raise RcnnError(f"{folder} has format {metrics.format}, but this rcnn reads up to {RUN_FORMAT}; upgrade it")
        resampled = read_json(analysis, _Analysis).resampled_map if analysis.exists() else []
        splits = folder / "splits.json"
        test_ids = read_json(splits, _Splits).test if splits.exists() else []
        return Run(folder, shaping_settings(read_config(folder)), metrics, resampled, test_ids)

    def margin_of_gap(self, other: "Run") -> float | None:
        """Of the difference in test mAP. Both runs are scored on the same resamplings, so shared noise cancels."""
        is_paired = self.test_ids and self.test_ids == other.test_ids and self.resampled_map and other.resampled_map
        return _margin(np.subtract(self.resampled_map, other.resampled_map)) if is_paired and self != other else None

    @property
    def paper(self) -> tuple[float | None, float | None]:
        settings = self.settings
        if (settings["warp"], settings["padding"]) != ("anisotropic", 16):
            return None, None
        tuned = settings["finetune.steps"] > 0
        layer = settings["svm.layer"].replace("auto", "fc7" if tuned else "")
        without, regressed = PAPER.get((tuned, layer, settings["classifier"]), (None, None))
        return without, regressed if settings["bbox.enabled"] else None


def find_runs(paths: Sequence[Path]) -> list[Run]:
    """Each path is a finished run, or a folder of them."""
    folders = []
    for path in paths:
        found = [file.parent for pattern in ("metrics.json", "*/metrics.json") for file in sorted(path.glob(pattern))]
        if not found:
            raise RcnnError(f"{path} holds no finished run (no metrics.json)")
        folders += found
    return [Run.read(folder) for folder in dict.fromkeys(folders)]


class Comparison:
    """Rows are in order of validation mAP, the figure to choose by."""

    def __init__(self, runs: Sequence[Run], with_paper: bool = False) -> None:
        self.runs = sorted(runs, key=lambda run: -(run.metrics.val["map"] or 0))
        keys = dict.fromkeys(key for run in runs for key in run.settings)
        self.keys = [key for key in keys if len({repr(run.settings.get(key)) for run in runs}) > 1]
        self.header = ["run", *self.keys, "val mAP", "test mAP", "± 95%", "without regression"]
        self.header += [*["paper without regression", "paper"] * with_paper, "± 95% of the gap to the first"]
        self.rows = [
            [*self._row(run), *(run.paper if with_paper else ()), run.margin_of_gap(self.runs[0])] for run in self.runs
        ]

    def _row(self, run: Run) -> list[object]:
        settings = [str(run.settings.get(key)) for key in self.keys]
        metrics, margin = run.metrics, _margin(run.resampled_map)
        return [
            run.folder.resolve().name,
            *settings,
            metrics.val["map"],
            metrics.map,
            margin,
            metrics.map_without_regression,
        ]

    def write_csv(self, path: Path) -> None:
        with csv_rows(path) as write:
            write(self.header)
            for row in self.rows:
                write(row)

    def write_plot(self, path: Path) -> None:
        labels = [", ".join(f"{key}={run.settings.get(key)}" for key in self.keys) for run in self.runs]
        labels = [
            label if 0 < len(label) < 80 else run.folder.name for label, run in zip(labels, self.runs, strict=True)
        ]
        series = {
            "val": [run.metrics.val["map"] or np.nan for run in self.runs],
            "test": [run.metrics.map or np.nan for run in self.runs],
        }
        write_bytes(path, plots.render(plots.bars(labels, series, "mAP", width=10), path.suffix[1:]))
