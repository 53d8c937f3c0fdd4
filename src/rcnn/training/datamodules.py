"""Batches for fine-tuning and for pre-training. An item of these data sets is a whole batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from rcnn.boxes import Size, mirror
from rcnn.data.images import find_images, load_image, shrink
from rcnn.data.records import Record
from rcnn.errors import RcnnError
from rcnn.model.encoder import RegionEncoder
from rcnn.training import ranks
from rcnn.training.experiment import Experiment
from rcnn.training.labels import soft_targets
from rcnn.training.sampler import RegionSampler

Batch = dict[str, Any]
"""`labels`, with either `samples` or, where the trunk's map is trained, `images` of (pixels, boxes, size).

Soft labels add `targets`, a row of probabilities for each region.
"""


class _Steps(Dataset[Batch]):
    def __init__(self, make_batch: Callable[[int], Batch], steps: range) -> None:
        self.make_batch, self.steps = make_batch, steps

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int) -> Batch:
        return self.make_batch(self.steps[index])


class _StepModule(pl.LightningDataModule, ABC):
    """One long epoch that starts at the trainer's current step."""

    def __init__(self, workers: int, val_batches: int) -> None:
        super().__init__()
        self.workers, self.val_batches = workers, val_batches

    @abstractmethod
    def batch(self, split: str, rank: int, rank_count: int, step: int) -> Batch: ...

    def _loader(self, split: str, steps: range) -> DataLoader[Batch]:
        steps_of_rank = _Steps(partial(self.batch, split, ranks.index(), ranks.count()), steps)
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        # Forked workers share the tables of regions; on a CPU they would only take cores from the network.
        workers = self.workers if on_gpu else 0
        context = "fork" if workers else None
        return DataLoader(steps_of_rank, None, num_workers=workers, pin_memory=on_gpu, multiprocessing_context=context)

    def train_dataloader(self) -> DataLoader[Batch]:
        assert self.trainer is not None
        # Longer than needed: after a resume, Lightning's count of batches goes on from where it was.
        start = self.trainer.global_step
        return self._loader("train", range(start, start + self.trainer.max_steps))

    def val_dataloader(self) -> DataLoader[Batch]:
        return self._loader("val", range(self.val_batches))


class RegionDataModule(_StepModule):
    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment.workers, experiment.finetune.val_batches)
        self.experiment = experiment

    @cached_property
    def samplers(self) -> dict[str, RegionSampler]:
        experiment = self.experiment
        return {
            split: RegionSampler(
                experiment.dataset.splits[split], experiment.proposals, experiment.finetune, experiment.seed
            )
            for split in ("train", "val")
        }

    def train_dataloader(self) -> DataLoader[Batch]:
        if not self.samplers["train"].can_draw:
            raise RcnnError("no proposal is background, so there is nothing to fine-tune on; allow more proposals")
        self.val_batches *= self.samplers["val"].can_draw
        return super().train_dataloader()

    def batch(self, split: str, rank: int, rank_count: int, step: int) -> Batch:
        experiment, recipe = self.experiment, self.experiment.finetune
        draw = self.samplers[split].share(step, rank, rank_count)
        draw = draw.select(draw.images.argsort(kind="stable"))
        images, firsts = np.unique(draw.images, return_index=True)
        records = [experiment.dataset.splits[split][image] for image in images]
        rows = np.split(draw.rows, firsts[1:])
        boxes = [experiment.store.regions(record, True)[own] for record, own in zip(records, rows, strict=True)]

        batch: Batch = {"labels": torch.from_numpy(draw.labels)}
        if recipe.soft_labels:
            rule = len(experiment.dataset.classes), recipe.iou, recipe.soft_labels
            batch["targets"] = torch.cat([soft_targets(r, own, *rule) for r, own in zip(records, boxes, strict=True)])
        if experiment.trains_shared_map:
            return batch | {"images": list(map(self._whole_image, records, boxes, draw.mirrored[firsts]))}
        counts = list(map(len, rows))
        sizes = torch.from_numpy(np.repeat([record.size for record in records], counts, axis=0))
        windows = experiment.encoder.encoding.warp(torch.cat(boxes), sizes).mirror(torch.from_numpy(draw.mirrored))
        sources = list(map(experiment.store.source, records))
        return batch | {"samples": experiment.encoder.sample_batch(sources, counts, windows)}

    def _whole_image(self, record: Record, boxes: Tensor, mirrored: bool) -> tuple[Tensor, Tensor, Size]:
        pixels = torch.from_numpy(shrink(load_image(record.file), self.experiment.encoder.encoding.image_size))
        if mirrored:
            return pixels.flip(1), mirror(boxes, record.size[0]), record.size
        return pixels, boxes, record.size


class ImageFolderDataModule(_StepModule):
    """`root/train/CLASS/*` and `root/val/CLASS/*`. Training crops are random windows of each image."""

    def __init__(
        self, root: Path, encoder: RegionEncoder, batch_size: int, val_batches: int, workers: int, seed: int
    ) -> None:
        super().__init__(workers, val_batches)
        self.encoder, self.batch_size, self.seed = encoder, batch_size, seed
        self.classes = sorted(folder.name for folder in root.glob("train/[!.]*") if folder.is_dir())
        self.items = {
            split: [
                (path, label) for label, name in enumerate(self.classes) for path in find_images(root / split / name)
            ]
            for split in ("train", "val")
        }
        if len(self.classes) < 2 or not self.items["train"]:
            raise RcnnError(f"{root} must hold train/CLASS/IMAGE for two classes or more")
        self.val_batches *= bool(self.items["val"])

    def batch(self, split: str, rank: int, rank_count: int, step: int) -> Batch:
        rng, items = np.random.default_rng([self.seed, step]), self.items[split]
        chosen = rng.choice(len(items), self.batch_size, replace=self.batch_size > len(items))
        is_training = split == "train"
        margins = torch.from_numpy(rng.uniform(0, 0.2, (self.batch_size, 4)) * is_training).float()
        mirrored = (rng.random(self.batch_size) < 0.5) & is_training
        samples, labels = [], []
        for position in range(rank, self.batch_size, rank_count):
            path, label = items[chosen[position]]
            source = self.encoder.source(load_image(path))
            size = source.shape[1], source.shape[0]
            box = (torch.tensor([0, 0, 1, 1]) - margins[position]).abs() * torch.tensor(size * 2)
            sample = self.encoder.sample(source, box[None], size)
            samples.append(sample.flip(3) if mirrored[position] else sample)
            labels.append(label)
        return {"samples": torch.cat(samples), "labels": torch.tensor(labels)}
