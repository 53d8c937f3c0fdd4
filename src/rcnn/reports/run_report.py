"""What a finished run leaves for people: pictures, error tables and report.html."""

import base64
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from rcnn.data.images import load_image
from rcnn.evaluation import mistakes
from rcnn.evaluation.recall import Coverage
from rcnn.evaluation.scores import bootstrap_map
from rcnn.evaluation.voc import Judged, Objects, judge
from rcnn.files import safe_name, write_json, write_text
from rcnn.pipeline.result import Run
from rcnn.proposals.stored import GivenProposals
from rcnn.regions import Detections
from rcnn.reports import drawing, plots, tables
from rcnn.reports.advice import advise
from rcnn.reports.answers import answers
from rcnn.solvers.calibration import BEST_F1, Thresholds

_SHOWN = 4
_PAGES = jinja2.Environment(loader=jinja2.PackageLoader("rcnn.reports", ""), autoescape=True, trim_blocks=True)
_PAGES.filters["cell"] = tables.cell


def _data_url(plot: Figure) -> str:
    return f"data:image/png;base64,{base64.b64encode(plots.render(plot)).decode()}"


class RunReport:
    """The report is about the test split."""

    def __init__(
        self, run: Run, similar: Sequence[Sequence[str]], *, has_regression: bool = True, aim: Thresholds = BEST_F1
    ) -> None:
        self.run, self.similar, self.aim = run, similar, aim
        self.classes, self.records = run.dataset.classes, run.dataset.splits["test"]
        self.objects, self.outcome = Objects.of(self.records), run.outcomes["test"]
        self.thresholds = run.detector.min_scores.cpu().numpy()
        self.variants = {"with regression": self.outcome} if has_regression else {}
        self.variants["without regression"] = run.unrefined["test"]

    @cached_property
    def judged(self) -> dict[str, Judged]:
        return {
            name: judge(outcome.results, self.objects, len(self.classes)) for name, outcome in self.variants.items()
        }

    @cached_property
    def coverage(self) -> Coverage:
        return Coverage.of(self.records, [self.run.proposals[record] for record in self.records])

    @cached_property
    def analysis(self) -> dict[str, Any]:
        final, objects, classes = next(iter(self.judged.values())), self.objects, self.classes
        metric = "voc07" if self.outcome.scores.metric == "voc07" else "voc12"
        return {
            "false_positives": {
                name: mistakes.false_positives(judged, objects, classes, self.similar)
                for name, judged in self.judged.items()
            },
            "misses": mistakes.misses(final, objects, classes, self.thresholds, self.coverage.best()),
            "confusion": self.run.counts["test"].confusion.tolist(),
            "proposals": {"recall": self.coverage.recall(), "mabo": self.coverage.mabo()},
            "resampled_map": bootstrap_map(self.outcome.results, self.records, len(classes), metric),
        }

    @cached_property
    def advice(self) -> list[str]:
        return advise(self.run.dataset, self.run.counts["test"], self.analysis["misses"], self.aim)

    def picture(self, image: int) -> Image.Image:
        results, record = self.outcome.results, self.records[image]
        shown = results.select((results.images == image) & (results.scores >= self.thresholds[results.labels]))
        boxes, scores, labels = map(torch.from_numpy, (shown.boxes, shown.scores, shown.labels))
        detections = Detections(boxes=boxes, scores=scores, labels=labels)
        return drawing.draw(load_image(record.file), detections, self.classes, truth=record.boxes, longest_side=640)

    def picture_with_masks(self, image: int) -> Image.Image:
        """A run keeps no masks, so they are made again. That takes a detector which finds its own proposals."""
        detector = self.run.detector
        if not detector.has_masks or isinstance(detector.proposer, GivenProposals):
            return self.picture(image)
        pixels, truth = load_image(self.records[image].file), self.records[image].boxes
        return drawing.draw(pixels, detector(pixels), self.classes, truth=truth, longest_side=640)

    def _gallery(self, correct: bool) -> list[tuple[str, str]]:
        """Draw the images of the surest detections that are right, or wrong."""
        judged = next(iter(self.judged.values()))
        found = judged.results.select(judged.correct == correct)
        found = found.select(np.argsort(-found.scores, kind="stable"))
        found = found.select(np.sort(np.unique(found.images, return_index=True)[1])[:_SHOWN])
        return [
            (
                drawing.jpeg_url(self.picture(image)),
                f"{self.records[image].file.name}: {self.classes[label]} {score:.2f}",
            )
            for image, label, score, _ in zip(*found, strict=True)
        ]

    def _scored_sections(self) -> dict[str, Any]:
        totals = {
            name: [sum(counts[kind] for counts in by_class.values()) for kind in mistakes.FALSE_POSITIVES]
            for name, by_class in self.analysis["false_positives"].items()
        }
        most = max(len(self.run.proposals[record]) for record in self.records)
        return {
            "answers": answers(self.run.counts["test"], self.run.dataset),
            "aim": self.aim,
            "advice": self.advice,
            "analysis": self.analysis,
            "interval": np.percentile(self.analysis["resampled_map"], [2.5, 97.5]).tolist(),
            "ap_header": ["class", *self.variants],
            "ap_rows": tables.ap_rows(self.classes, (outcome.scores for outcome in self.variants.values())),
            "pr_plot": _data_url(plots.precision_recall(self.outcome.scores.curves)),
            "recall_plot": _data_url(plots.proposal_recall(self.coverage, max(most, 1))),
            "error_plot": _data_url(plots.bars(mistakes.FALSE_POSITIVES, totals, "false positives")),
            "galleries": {"Best detections": self._gallery(True), "Worst detections": self._gallery(False)},
        }

    def _mask_section(self) -> dict[str, Any]:
        if "test" not in self.run.mask_scores:
            return {}
        masks = self.run.mask_scores["test"]
        interval = np.percentile(masks.resampled_miou, [2.5, 97.5]).tolist()
        return {"masks": masks, "mask_rows": tables.mask_rows(self.classes, masks), "miou_interval": interval}

    def write(self, folder: Path, settings: Mapping[str, Any], picture_count: int) -> None:
        run, is_scored = self.run, self.outcome.scores.map is not None
        for image, record in enumerate(self.records[:picture_count]):
            drawing.save(self.picture_with_masks(image), folder / "pictures" / f"{safe_name(str(record.id))}.jpg")
        progress: dict[str, Any] = {"seconds": run.seconds, "mining": [step._asdict() for step in run.mining]}
        if "test" in run.mask_scores:
            progress["resampled_miou"] = run.mask_scores["test"].resampled_miou
        write_json(folder / "analysis.json", progress | (self.analysis if is_scored else {}))
        page = _PAGES.get_template("report.html.jinja").render(
            name=run.run_dir.resolve().name,
            dataset=run.dataset,
            scores=self.outcome.scores,
            settings=settings,
            run=run,
            mining_plot=_data_url(plots.mining(run.mining)) if run.mining else None,
            **(self._scored_sections() if is_scored else {}),
            **self._mask_section(),
        )
        write_text(folder / "report.html", page)
