"""The step that gives every image its proposals."""

import logging

import numpy as np
import torch
from torchvision.ops import box_convert

from rcnn.cache.sources import Proposals, Sources, collect_proposals, map_reading_tasks, search_task
from rcnn.data.records import Dataset, Record
from rcnn.data.views import View
from rcnn.errors import RcnnError
from rcnn.evaluation.recall import Coverage
from rcnn.pipeline.job import Built, Job, ProposerChoice
from rcnn.pipeline.networks import train_part
from rcnn.pipeline.settings import Method
from rcnn.pipeline.start import Start
from rcnn.pipeline.views import Views
from rcnn.proposals.base import Proposer
from rcnn.proposals.learned import LearnedProposals, LearnedProposer
from rcnn.proposals.stored import CONVENTION, GivenProposals, ProposalsFile, StoredProposals
from rcnn.regions import Regions

log = logging.getLogger(__name__)

_ENOUGH_OBJECTS = 10


def propose(
    job: Job, method: Method, dataset: Dataset, sources: Sources, choice: Built[ProposerChoice], start: Start
) -> tuple[Proposer, Proposals]:
    """Return the proposer, trained if it has parameters, and its proposals for every image."""
    records, training = [record for split in dataset.splits.values() for record in split], dataset.splits["train"]
    proposer, identity = choice
    if isinstance(proposer, ProposalsFile):
        if any(isinstance(record, View) for record in records):
            raise RcnnError("a file has proposals for whole images only; set tiles=off and views.count=0")
        return GivenProposals(), _read_proposals(proposer, records, training)
    if isinstance(proposer, LearnedProposals):
        limit = proposer.limit or max(100, 3 * max(len(record.labels) for record in training + dataset.splits["val"]))
        channels = sources.channels(training[0])
        torch.manual_seed(method.seed)
        proposer, identity = LearnedProposer(proposer, channels, len(dataset.classes), limit), f"{identity} {limit}"
    if proposer.reads_maps and method.trains_shared_map:
        name = type(proposer).__name__
        raise RcnnError(f"{name} reads maps that would change under it; set finetune.train_trunk=false")
    if proposer.is_trainable:
        start.give_weights(proposer, dataset.classes)
        train_part(job, "proposer", Built(proposer, identity), method.proposer_training, method.seed, dataset, sources)
    proposer.to(job.device).eval()
    with job.timed("proposals"):
        if proposer.reads_maps:
            tasks = map_reading_tasks(proposer, identity, sources, records)
            return proposer, collect_proposals(job.cache, records, tasks, sources.threads)
        tasks = [search_task(proposer, identity, record) for record in records]
        return proposer, collect_proposals(job.cache, records, tasks, job.workers)


def of_whole_images(views: Views, proposals: Proposals) -> Proposals:
    """Gather the proposals of each image's passes, in the image's pixels and in the order of their ranks."""
    gathered = {}
    for record, passes in views.passes.items():
        if all(view in proposals for view in passes.values()):
            parts = [Regions(proposals[view], scores=-torch.arange(len(proposals[view]))) for view in passes.values()]
            shifted = [part.shift(*one.window[:2]) for part, one in zip(parts, passes, strict=True)]
            gathered[record] = Regions.cat(shifted).best_first().boxes
    return gathered


def report_recall(job: Job, dataset: Dataset, proposals: Proposals) -> dict[str, float]:
    """Say, for each split that has objects, what share of them some proposal overlaps at IoU 0.5 or more."""
    labelled = {role: records for role, records in dataset.splits.items() if dataset.object_counts(role).any()}
    labelled = {role: records for role, records in labelled.items() if records[0] in proposals}
    recalls = {role: _recall(records, proposals) for role, records in labelled.items()}
    shares = ", ".join(f"{recall:.3f} of the {role} objects" for role, recall in recalls.items())
    log.info("  Proposals: %.0f an image, with a recall of %s.", np.mean(list(map(len, proposals.values()))), shares)
    job.log({f"{role}/proposal_recall": recall for role, recall in recalls.items()})
    return recalls


def _recall(records: list[Record], proposals: Proposals) -> float:
    return Coverage.of(records, [proposals[record] for record in records]).recall()


def _read_proposals(file: ProposalsFile, records: list[Record], labelled: list[Record]) -> Proposals:
    """Read a file of proposals, and refuse it if the labels show that it means its numbers in another way."""
    stored = StoredProposals(file, [record.file for record in records])
    raw = {record: torch.as_tensor(stored.boxes[record.file]).float().reshape(-1, 4) for record in labelled}
    if fault := _misreading(labelled, raw):
        raise RcnnError(f"{stored.path}: {fault}. {CONVENTION}")
    return {record: stored.of(record.file, record.size) for record in records}


def _misreading(records: list[Record], raw: Proposals) -> str | None:
    if sum((~record.ignored).sum() for record in records) < _ENOUGH_OBJECTS:
        return None
    recall = _recall(records, raw)
    readings = {
        "y before x": lambda boxes: boxes[:, [1, 0, 3, 2]],
        "x, y, width, height": lambda boxes: box_convert(boxes, "xywh", "xyxy"),
        "a centre and a size": lambda boxes: box_convert(boxes, "cxcywh", "xyxy"),
    }
    for name, convert in readings.items():
        other = _recall(records, {record: convert(boxes) for record, boxes in raw.items()})
        if 1 - other < (1 - recall) / 2 and other > recall + 0.1:
            return f"its boxes reach {recall:.0%} of the training objects, but {other:.0%} if they are read as {name}"
    corners = torch.cat(list(raw.values()))[:, :2]
    if len(corners) and corners.min() == 1 and (corners == 1).any(dim=1).sum() >= _ENOUGH_OBJECTS:
        return "its boxes are 1-based: many start at 1, and none before"
    if recall < 0.1:
        return f"its boxes reach only {recall:.0%} of the training objects, so they cannot be these images'"
    return None
