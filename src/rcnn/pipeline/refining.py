"""The step that trains the edge refiner."""

import torch

from rcnn.cache.sources import Sources
from rcnn.data.records import Dataset, Record
from rcnn.finetune.parts import draws_for
from rcnn.model.refinement import RefineEdges
from rcnn.pipeline.job import Built, Job
from rcnn.pipeline.networks import train_part
from rcnn.pipeline.settings import Method
from rcnn.pipeline.start import Start


def _weight(record: Record) -> int:
    return draws_for(int((~record.ignored).sum()))


def train_refiner(job: Job, method: Method, dataset: Dataset, sources: Sources, start: Start) -> list[RefineEdges]:
    """Return the stage that refines edges, or no stage if the run has none."""
    if method.refine == "none":
        return []
    rules, channels = method.refiner, sources.channels(dataset.splits["train"][0])
    torch.manual_seed(method.seed)
    stage = RefineEdges(rules, channels)
    start.give_weights(stage, dataset.classes)
    identity = repr((rules.dropout, rules.boxes_per_image))  # the other rules do not bear on training
    train_part(job, "refiner", Built(stage, identity), method.refiner_training, method.seed, dataset, sources, _weight)
    return [stage]
