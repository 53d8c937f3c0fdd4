"""A finished run, and the files that hold its results."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from rcnn import ranks
from rcnn.cache.sources import Proposals
from rcnn.data.records import Dataset, Record
from rcnn.data.views import write_views
from rcnn.evaluation.counts import Counts
from rcnn.evaluation.result_files import write_coco, write_comp4
from rcnn.evaluation.segmentation import MaskScores
from rcnn.files import write_json
from rcnn.model.detector import FILE_NAME, Detector
from rcnn.pipeline.assessment import Outcome
from rcnn.pipeline.run_folder import RUN_FORMAT
from rcnn.pipeline.start import VIEWS_FILE
from rcnn.solvers.svm import MiningRound


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """`outcomes` has the detections and scores of "val" and "test", and `unrefined` has them without regression."""

    detector: Detector
    run_dir: Path
    dataset: Dataset
    proposals: Proposals
    outcomes: dict[str, Outcome]
    unrefined: dict[str, Outcome]
    proposal_recall: dict[str, float]
    mining: list[MiningRound]
    seconds: dict[str, float]
    mask_scores: dict[str, MaskScores]
    """These are the scores of the detector's masks, on each of the two splits that has true ones."""
    views: Sequence[Record] = ()
    """The networks learned from these: the training images, or their tiles or augmented views."""
    count_figures: dict[str, dict[str, Any]] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        """Only the first rank has the detections to count, so it tells the others."""
        labelled = [split for split, outcome in self.outcomes.items() if outcome.scores.map is not None]
        classes = self.dataset.classes
        self.count_figures.update(ranks.on_first(lambda: {own: self.counts[own].as_json(classes) for own in labelled}))

    @cached_property
    def counts(self) -> dict[str, Counts]:
        """These say how each split's detections fare at the stored thresholds."""
        thresholds, splits = self.detector.min_scores.cpu().numpy(), self.dataset.splits
        return {role: Counts(own.results, splits[role], thresholds) for role, own in self.outcomes.items()}

    @property
    def metrics(self) -> dict[str, Any]:
        """These are the figures of metrics.json."""
        test, val = self._figures("test"), self._figures("val")
        thresholds, leaks = self.detector.thresholds, self.dataset.leaks
        pasting = {"paste_threshold": self.detector.paste_threshold} if self.detector.has_masks else {}
        return {"format": RUN_FORMAT, **test, "val": val, "thresholds": thresholds, **pasting, "leaks": leaks}

    def _figures(self, split: str) -> dict[str, Any]:
        unrefined = self.unrefined[split].scores
        return self.outcomes[split].scores.as_json() | {
            "map_without_regression": unrefined.map,
            "ap_without_regression": unrefined.ap,
            "proposal_recall": self.proposal_recall.get(split),
            **self.count_figures.get(split, {}),
            **self._mask_figures(split),
        }

    def _mask_figures(self, split: str) -> dict[str, Any]:
        if split in self.mask_scores:
            return self.mask_scores[split].as_json()
        return {"miou": None} if self.detector.has_masks else {}

    def logged_figures(self) -> dict[str, float | None]:
        figures = {}
        for split, (_, scores) in self.outcomes.items():
            figures[f"{split}/map"] = scores.map
            figures[f"{split}/map_without_regression"] = self.unrefined[split].scores.map
            figures |= {f"{split}/ap/{name}": ap for name, ap in scores.ap.items()}
            figures |= {f"{split}/coco/{name}": value for name, value in scores.coco.items()}
        for split, masks in self.mask_scores.items():
            figures |= {f"{split}/miou": masks.miou, f"{split}/mask_coco/ap": masks.coco["ap"]}
        return figures

    def write(self, folder: Path) -> None:
        dataset, results = self.dataset, self.outcomes["test"].results
        self.detector.save(folder / FILE_NAME)
        name = "test" if " " in dataset.origins["test"] else dataset.origins["test"]
        write_comp4(folder / "results", name, results, dataset.splits["test"], dataset.classes)
        write_coco(folder / "results/coco.json", results, dataset.splits["test"], dataset.category_ids)
        write_json(folder / "splits.json", {role: [r.id for r in records] for role, records in dataset.splits.items()})
        write_views(folder / VIEWS_FILE, self.views)
        write_json(folder / "metrics.json", self.metrics)

    def __repr__(self) -> str:
        lines = [f"A run in {self.run_dir}, with a detector of {len(self.dataset.classes)} classes"]
        for split, (_, scores) in self.outcomes.items():
            if scores.map is None:
                figure = "no labels"
            else:
                figure = f"mAP {scores.map:.3f} ({scores.metric}), COCO AP {scores.coco['ap']:.3f}"
            lines.append(f"  {split}: {figure}, on {len(self.dataset.splits[split])} images")
            if masks := self.mask_scores.get(split):
                lines[-1] += f"; mIoU {masks.miou:.3f}, on {masks.images} images"
        return "\n".join(lines)
