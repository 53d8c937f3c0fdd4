"""Several runs side by side: the settings that differ, and the scores."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rcnn.data.text import read_json
from rcnn.errors import RcnnError
from rcnn.files import csv_rows, write_bytes
from rcnn.pipeline.run_folder import RUN_FORMAT, read_config, shaping_settings
from rcnn.reports import plots
from rcnn.reports.tables import print_table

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
PAPER_THRESHOLDS = {"finetune.iou": 0.5, "svm.negative_iou": 0.3, "bbox.min_iou": 0.6}
# Their mIoU on VOC 2011 val, by the segments' features and layer.
PAPER_MIOU = {
    "full": {"fc6": 0.430, "fc7": 0.425},
    "fg": {"fc6": 0.437, "fc7": 0.421},
    "full+fg": {"fc6": 0.479, "fc7": 0.458},
}


@dataclass
class _Metrics:
    format: int
    metric: str
    map: float | None
    map_without_regression: float | None
    val: dict[str, Any]
    coco: dict[str, float | None] = field(default_factory=dict)
    miou: float | None = None


@dataclass
class _Analysis:
    resampled_map: list[float] = field(default_factory=list)
    resampled_miou: list[float] = field(default_factory=list)


@dataclass
class _Splits:
    test: list[str | int]


def _margin(resampled: Sequence[float] | np.ndarray) -> float | None:
    return float(1.96 * np.std(resampled)) if len(resampled) else None


def _spread(scores: Sequence[float | None]) -> tuple[float | None, float | None]:
    known = [score for score in scores if score is not None]
    return statistics.mean(known) if known else None, statistics.stdev(known) if len(known) > 1 else None


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    settings: dict[str, Any]
    metrics: _Metrics
    resampled_map: list[float]
    test_ids: list[str | int]
    resampled_miou: list[float]

    @staticmethod
    def read(folder: Path) -> "StoredRun":
        metrics, analysis = read_json(folder / "metrics.json", _Metrics), folder / "analysis.json"
        if metrics.format > RUN_FORMAT:
            raise RcnnError(f"{folder} has format {metrics.format}, but this rcnn reads up to {RUN_FORMAT}; upgrade it")
        # The resampled figures are at IoU 0.5, so they say nothing about the noise of a mAP by COCO's metric.
        resampled = read_json(analysis, _Analysis) if analysis.exists() else _Analysis()
        maps = resampled.resampled_map if metrics.metric != "coco" else []
        splits = folder / "splits.json"
        test_ids = read_json(splits, _Splits).test if splits.exists() else []
        settings = shaping_settings(read_config(folder))
        return StoredRun(folder, settings, metrics, maps, test_ids, resampled.resampled_miou)

    def margin_of_gap(self, other: "StoredRun") -> float | None:
        """Return the margin of the difference in test mAP. The runs share resamplings, so shared noise cancels."""
        is_paired = self.test_ids and self.test_ids == other.test_ids and self.resampled_map and other.resampled_map
        return _margin(np.subtract(self.resampled_map, other.resampled_map)) if is_paired and self != other else None

    @property
    def paper(self) -> tuple[float | None, float | None]:
        settings = self.settings
        if (settings["warp"], settings["padding"]) != ("anisotropic", 16) or settings.get("masks") == "regions":
            return None, None
        tuned = settings["finetune.steps"] != 0
        layer = settings["svm.layer"].replace("auto", "fc7" if tuned else "")
        without, regressed = PAPER.get((tuned, layer, settings["classifier"]), (None, None))
        return without, regressed if settings["bbox.enabled"] else None


def find_runs(paths: Sequence[Path]) -> list[StoredRun]:
    """Each path is a finished run, or a folder of them."""
    folders = []
    for path in paths:
        found = [file.parent for pattern in ("metrics.json", "*/metrics.json") for file in sorted(path.glob(pattern))]
        if not found:
            raise RcnnError(f"{path} holds no finished run (no metrics.json)")
        folders += found
    return [StoredRun.read(folder) for folder in dict.fromkeys(folders)]


def print_segmentation_study(runs: Sequence[StoredRun]) -> None:
    """Print the paper's table of mIoU beside ours, and the gaps that its two findings are about."""
    scored = [run for run in runs if run.resampled_miou]
    cells = {(run.settings["segments.features"], run.settings["svm.layer"]): run for run in scored}
    rows: list[list[object]] = []
    for features, published in PAPER_MIOU.items():
        rows.append([features])
        for layer, figure in published.items():
            run = cells.get((features, layer))
            rows[-1] += [run and run.metrics.miou, run and _margin(run.resampled_miou), figure]
    print_table(["test mIoU", "fc6", "± 95%", "paper (VOC 2011 val)", "fc7", "± 95%", "paper (VOC 2011 val)"], rows)

    claims = [(("full+fg", layer), (other, layer)) for layer in ("fc6", "fc7") for other in ("full", "fg")]
    claims += [((features, "fc6"), (features, "fc7")) for features in PAPER_MIOU]
    gaps = []
    for better, worse in claims:
        if better in cells and worse in cells and cells[better].test_ids == cells[worse].test_ids:
            gap = np.subtract(cells[better].metrics.miou or 0, cells[worse].metrics.miou or 0).item()
            margin = _margin(np.subtract(cells[better].resampled_miou, cells[worse].resampled_miou))
            in_paper = PAPER_MIOU[better[0]][better[1]] - PAPER_MIOU[worse[0]][worse[1]]
            gaps.append([f"{' '.join(better)} over {' '.join(worse)}", gap, margin, in_paper])
    print_table(["gap in mIoU", "here", "± 95%", "paper"], gaps)


class Comparison:
    """Rows are in order of validation mAP, the figure to choose by."""

    def __init__(self, runs: Sequence[StoredRun], with_paper: bool = False) -> None:
        self.runs = sorted(runs, key=lambda run: -(run.metrics.val["map"] or 0))
        keys = dict.fromkeys(key for run in runs for key in run.settings)
        self.keys = [key for key in keys if len({repr(run.settings.get(key)) for run in runs}) > 1]
        self.header = ["run", *self.keys, "val mAP", "test mAP", "± 95%", "without regression"]
        if with_paper:
            self.header += ["paper without regression", "paper"]
        self.header += ["± 95% of the gap to the first", "test COCO AP"]
        self.rows = [
            [
                *self._row(run),
                *(self._paper(run) if with_paper else ()),
                run.margin_of_gap(self.runs[0]),
                run.metrics.coco.get("ap"),
            ]
            for run in self.runs
        ]
        if any(run.metrics.miou is not None for run in runs):
            self.header += ["val mIoU", "test mIoU", "± 95% of mIoU"]
            for row, run in zip(self.rows, self.runs, strict=True):
                row += [run.metrics.val.get("miou"), run.metrics.miou, _margin(run.resampled_miou)]
        self.with_paper = with_paper

    def _paper(self, run: StoredRun) -> tuple[float | None, float | None]:
        """Where the runs differ in their IoU thresholds, only the paper's own have its figures."""
        is_like = all(run.settings[key] == value for key, value in PAPER_THRESHOLDS.items() if key in self.keys)
        return run.paper if is_like else (None, None)

    def _row(self, run: StoredRun) -> list[object]:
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

    def over_seeds(self) -> tuple[list[str], list[list[object]]]:
        """Return a table of the means and standard deviations of the runs that differ only in their seed."""
        keys = [key for key in self.keys if key != "seed"]
        groups = defaultdict(list)
        for run in self.runs:
            groups[tuple(str(run.settings.get(key)) for key in keys)].append(run.metrics)
        rows: list[list[object]] = []
        for settings, runs in groups.items():
            val, test = _spread([run.val["map"] for run in runs]), _spread([run.map for run in runs])
            rows.append([*settings, len(runs), *val, *test])
        return [*keys, "seeds", "mean val mAP", "sd of val", "mean test mAP", "sd of test"], rows

    def print(self) -> None:
        print_table(self.header, self.rows)
        if "seed" in self.keys:
            print_table(*self.over_seeds())
        if self.with_paper and set(self.keys) == {"segments.features", "svm.layer"}:
            print_segmentation_study(self.runs)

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
