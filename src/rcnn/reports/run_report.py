"""What a finished run leaves for people: pictures, error tables and report.html."""

import base64
from collections.abc import Mapping, Sequence
from functools import cached_property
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
from rcnn.model.postprocess import Detections
from rcnn.reports import drawing, plots, tables
from rcnn.training.experiment import Experiment

_SHOWN = 4
_PAGES = jinja2.Environment(loader=jinja2.PackageLoader("rcnn.reports", ""), autoescape=True, trim_blocks=True)
_PAGES.filters["cell"] = tables.cell


def _data_url(content: Figure | Image.Image) -> str:
    kind, data = ("png", plots.render(content)) if isinstance(content, Figure) else ("jpeg", drawing.jpeg(content))
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


class RunReport:
    """About the test split."""

    def __init__(self, experiment: Experiment, similar: Sequence[Sequence[str]]) -> None:
        self.experiment, self.similar = experiment, similar
        self.classes, self.records = experiment.dataset.classes, experiment.dataset.splits["test"]
        self.objects, self.outcome = Objects.of(self.records), experiment.outcomes["test"]
        self.thresholds = experiment.detector.linear.thresholds.cpu().numpy()
        self.variants = {"with regression": self.outcome} if experiment.bbox.enabled else {}
        self.variants["without regression"] = experiment.unrefined["test"]

    @cached_property
    def judged(self) -> dict[str, Judged]:
        return {
            name: judge(outcome.results, self.objects, len(self.classes)) for name, outcome in self.variants.items()
        }

    @cached_property
    def coverage(self) -> Coverage:
        return Coverage.of(self.records, [self.experiment.proposals[record] for record in self.records])

    @cached_property
    def analysis(self) -> dict[str, Any]:
        final, objects, classes = next(iter(self.judged.values())), self.objects, self.classes
        metric = "voc07" if self.experiment.metric == "voc07" else "voc12"
        return {
            "false_positives": {
                name: mistakes.false_positives(judged, objects, classes, self.similar)
                for name, judged in self.judged.items()
            },
            "misses": mistakes.misses(final, objects, classes, self.thresholds, self.coverage.best()),
            "proposals": {"recall": self.coverage.recall(), "mabo": self.coverage.mabo()},
            "resampled_map": bootstrap_map(self.outcome.results, self.records, len(classes), metric),
        }

    def picture(self, image: int) -> Image.Image:
        results, record = self.outcome.results, self.records[image]
        shown = results.select((results.images == image) & (results.scores >= self.thresholds[results.labels]))
        boxes, scores, labels = map(torch.from_numpy, (shown.boxes, shown.scores, shown.labels))
        detections = Detections(boxes=boxes, scores=scores, labels=labels)
        return drawing.draw(load_image(record.file), detections, self.classes, truth=record.boxes, longest_side=640)

    def _gallery(self, correct: bool) -> list[tuple[str, str]]:
        """The images of the surest detections that are right, or wrong."""
        judged = next(iter(self.judged.values()))
        found = judged.results.select(judged.correct == correct)
        found = found.select(np.argsort(-found.scores, kind="stable"))
        found = found.select(np.sort(np.unique(found.images, return_index=True)[1])[:_SHOWN])
        return [
            (
                _data_url(self.picture(image)),
                f"{self.records[image].file.name}: {self.classes[label]} {score:.2f}",
            )
            for image, label, score, _ in zip(*found, strict=True)
        ]

    def _scored_sections(self) -> dict[str, Any]:
        totals = {
            name: [sum(counts[kind] for counts in by_class.values()) for kind in mistakes.FALSE_POSITIVES]
            for name, by_class in self.analysis["false_positives"].items()
        }
        most = max(len(self.experiment.proposals[record]) for record in self.records)
        return {
            "analysis": self.analysis,
            "interval": np.percentile(self.analysis["resampled_map"], [2.5, 97.5]).tolist(),
            "ap_header": ["class", *self.variants],
            "ap_rows": tables.ap_rows(self.classes, (outcome.scores for outcome in self.variants.values())),
            "pr_plot": _data_url(plots.precision_recall(self.outcome.scores.curves)),
            "recall_plot": _data_url(plots.proposal_recall(self.coverage, max(most, 1))),
            "error_plot": _data_url(plots.bars(mistakes.FALSE_POSITIVES, totals, "false positives")),
            "galleries": {"Best detections": self._gallery(True), "Worst detections": self._gallery(False)},
        }

    def write(self, settings: Mapping[str, Any], picture_count: int) -> None:
        experiment, is_scored = self.experiment, self.outcome.scores.map is not None
        folder, history = experiment.run_dir, experiment.history
        for image, record in enumerate(self.records[:picture_count]):
            drawing.save(self.picture(image), folder / "pictures" / f"{safe_name(str(record.id))}.jpg")
        progress = {"seconds": history.seconds, "mining": [step._asdict() for step in history.mining]}
        write_json(folder / "analysis.json", progress | (self.analysis if is_scored else {}))
        page = _PAGES.get_template("report.html.jinja").render(
            name=folder.resolve().name,
            dataset=experiment.dataset,
            scores=self.outcome.scores,
            settings=settings,
            history=history,
            mining_plot=_data_url(plots.mining(history.mining)) if history.mining else None,
            **(self._scored_sections() if is_scored else {}),
        )
        write_text(folder / "report.html", page)
