"""What a review is about: a finished run, and its data as they are now."""

import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from pytorch_lightning.loggers.logger import DummyLogger

from rcnn.cache.entries import Cache
from rcnn.config.schema import RunConfig
from rcnn.config.stored import earlier_run
from rcnn.config.targets import build, build_loss, build_proposer, build_trainer_arguments
from rcnn.data.reader import Reader
from rcnn.data.records import Dataset, Record
from rcnn.data.splits import links_among, load_splits
from rcnn.errors import RcnnError
from rcnn.pipeline.folds import make_folds
from rcnn.pipeline.job import Job, OwnParts
from rcnn.pipeline.start import EarlierRun
from rcnn.review.opinions import FOLDS, second_opinions
from rcnn.review.suspects import Opinion


@dataclass(frozen=True)
class Subject:
    folder: Path
    config: RunConfig

    @cached_property
    def reader(self) -> Reader:
        root = self.config.data.root
        if root and not Path(root).expanduser().exists():
            raise RcnnError(f"the run's data was at {root}, which is not there from here; name it with --data")
        return build(self.config.data.reader, "data.reader")

    @cached_property
    def dataset(self) -> Dataset:
        """After `init`, the images that the earlier run learned were kept in training, and so they are here."""
        learned = set(self.run.learned_images) if self.config.init else set()
        return load_splits(self.reader, self.config.data, learned=learned)

    @cached_property
    def splits(self) -> dict[Record, str]:
        """This has each image once, with its split. A split that has no labels at all is left out."""
        first: dict[Path, tuple[Record, str]] = {}
        for role, records in self.dataset.splits.items():
            if self.dataset.object_counts(role).any():
                for record in records:
                    first.setdefault(record.file, (record, role))
        return dict(first.values())

    @property
    def memories(self) -> list[Path]:
        """These folders may remember dismissed suspects."""
        return [self.reader.root, self.folder, *([Path(self.config.init).expanduser()] if self.config.init else [])]

    @cached_property
    def run(self) -> EarlierRun:
        return earlier_run(self.folder, self.config)

    def opinions(self) -> dict[Record, Opinion]:
        config, records = self.config, list(self.splits)
        if config.masks == "regions":
            raise RcnnError("a review judges boxes, and this run scores segments; train one with experiment=fast")
        torch.manual_seed(config.seed)
        parts = OwnParts(build_proposer(config.proposals), build_loss(config.finetune.loss), callbacks=[])
        links, _ = links_among(records, config.data.group, self.reader.root)
        folds = make_folds(records, links, FOLDS, config.data.split_seed)
        arguments = build_trainer_arguments({"enable_checkpointing": False})
        with tempfile.TemporaryDirectory() as scratch:
            cache, device = Cache(config.cache_dir), torch.device(config.trainer.device_type)
            workers = config.workers or torch.get_num_threads()
            job = Job(Path(scratch), cache, DummyLogger(), config.trainer, arguments, device, workers)
            return second_opinions(job, config, parts, self.run, self.dataset, folds)
