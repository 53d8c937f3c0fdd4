"""Batches for fine-tuning and for pre-training. An item of these data sets is a whole batch."""

import copy
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from rcnn import ranks
from rcnn.boxes import mirror
from rcnn.cache.sources import Proposals, Sources, pixels_of, working_side_of
from rcnn.data.images import find_images, load_image
from rcnn.data.labels import soft_targets, training_regions
from rcnn.data.records import Dataset, Record
from rcnn.errors import RcnnError
from rcnn.finetune.optimisation import Learner
from rcnn.finetune.sampler import BatchRecipe, RegionSampler
from rcnn.finetune.workers import CachedSources, Step, Steps, without_weights
from rcnn.model.encoder import Encoder
from rcnn.model.warp import Windows

Batch = dict[str, Any]


class StepDataModule(pl.LightningDataModule):
    """Batch n depends on n alone, so training is one long epoch that starts at the Trainer's current step."""

    def __init__(self, val_batches: int, workers: int) -> None:
        super().__init__()
        self.val_batches, self.workers = val_batches, workers

    def prepare(self) -> None:
        """Cache what the batches are made from. Every rank calls this, but only if there is something to train."""

    def batch(self, split: str, rank: int, rank_count: int, step: int) -> Any:
        raise NotImplementedError

    def for_workers(self) -> Self:
        """Return a copy that makes the same batches in another process. It must pickle, and hold no network."""
        twin = copy.copy(self)
        twin.trainer = None
        return twin

    def uses_workers(self) -> bool:
        """On a CPU, worker processes would only take cores from the network."""
        return self.workers > 0 and self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"

    def _loader(self, split: str, steps: range) -> DataLoader[Any]:
        assert self.trainer is not None
        # Where a batch has fewer examples than there are ranks, the last ranks repeat the first ones' and count as 0.
        busy_ranks = min(ranks.count(), cast(Learner, self.trainer.lightning_module).batch_size)
        own = split, ranks.index() % busy_ranks, busy_ranks, steps
        if steps and self.uses_workers():
            return DataLoader(
                Steps(self.for_workers().batch, *own),
                batch_size=None,
                num_workers=min(self.workers, len(steps)),
                pin_memory=torch.cuda.is_available(),
                persistent_workers=True,  # one that is spawned takes seconds to start
            )
        return DataLoader(Steps(self.batch, *own), batch_size=None)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Make a batch that a worker has handed back, because only the network can restore one of its maps."""
        return self.batch(*batch) if isinstance(batch, Step) else batch

    def train_dataloader(self) -> DataLoader[Any]:
        assert self.trainer is not None
        # Longer than needed: after a resume, Lightning's count of batches goes on from where it was.
        start, batches_per_step = self.trainer.global_step, self.trainer.accumulate_grad_batches
        return self._loader(
            "train", range(start * batches_per_step, (start + self.trainer.max_steps) * batches_per_step)
        )

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader("val", range(self.val_batches))


class RegionDataModule(StepDataModule):
    """A batch has each region's `samples` and `labels` and, if the recipe asks for them, its `soft_labels`."""

    def __init__(
        self,
        dataset: Dataset,
        proposals: Proposals,
        sources: Sources,
        recipe: BatchRecipe,
        seed: int,
        val_batches: int,
        workers: int,
    ) -> None:
        super().__init__(val_batches, workers)
        self.dataset, self.proposals, self.sources, self.recipe, self.seed = dataset, proposals, sources, recipe, seed

    def for_workers(self) -> Self:
        twin = super().for_workers()
        records = self.dataset.splits["train"] + self.dataset.splits["val"]
        twin.sources, twin.samplers = cast(Sources, CachedSources(self.sources, records)), self.samplers
        return twin

    @cached_property
    def samplers(self) -> dict[str, RegionSampler]:
        splits = self.dataset.splits
        return {name: RegionSampler(splits[name], self.proposals, self.recipe, self.seed) for name in ("train", "val")}

    def prepare(self) -> None:
        self.sources.fill(self.dataset.splits["train"] + self.dataset.splits["val"])

    def train_dataloader(self) -> DataLoader[Batch]:
        if not self.samplers["train"].can_draw:
            raise RcnnError("no proposal is background, so there is nothing to fine-tune on; allow more proposals")
        return super().train_dataloader()

    def val_dataloader(self) -> DataLoader[Batch]:
        return super().val_dataloader() if self.samplers["val"].can_draw else self._loader("val", range(0))

    def batch(self, split: str, rank: int, rank_count: int, step: int) -> Batch:
        draw = self.samplers[split].share(step, rank, rank_count)
        draw = draw.select(draw.images.argsort(kind="stable"))
        images, firsts = np.unique(draw.images, return_index=True)
        records = [self.dataset.splits[split][image] for image in images]
        rows = np.split(draw.rows, firsts[1:])
        boxes = [
            training_regions(record, self.proposals[record])[own] for record, own in zip(records, rows, strict=True)
        ]

        batch = self.inputs(records, boxes, torch.from_numpy(draw.mirrored)) | {"labels": torch.from_numpy(draw.labels)}
        if self.recipe.soft_labels:
            soften = partial(soft_targets, class_count=len(self.dataset.classes), iou=self.recipe.iou)
            batch["soft_labels"] = torch.cat(
                list(map(partial(soften, softness=self.recipe.soft_labels), records, boxes))
            )
        return batch

    def inputs(self, records: list[Record], boxes: list[Tensor], mirrored: Tensor) -> Batch:
        """Sample each image's boxes. `mirrored` has a value for every box."""
        encoder, counts = self.sources.encoder, list(map(len, boxes))
        sizes = torch.from_numpy(np.repeat([record.size for record in records], counts, axis=0))
        windows = encoder.encoding.warp(torch.cat(boxes), sizes).mirror(mirrored)
        return {"samples": encoder.sample_batch(list(map(self.sources.source, records)), windows, counts)}


class WholeImageDataModule(RegionDataModule):
    """In place of `samples`, a batch has `images`: each image with its working side and its windows."""

    def prepare(self) -> None:
        pass

    def inputs(self, records: list[Record], boxes: list[Tensor], mirrored: Tensor) -> Batch:
        images = []
        for record, own, flags in zip(records, boxes, mirrored.split(list(map(len, boxes))), strict=True):
            image = pixels_of(record)
            if flags[0]:
                image, own = image.flip(1), mirror(own, record.size[0])
            images.append((image, working_side_of(record), self.sources.encoder.encoding.warp(own, record.size)))
        return {"images": images}


class ImageFolderDataModule(StepDataModule):
    """Batches come from `root/train/CLASS/*` and `root/val/CLASS/*`. Training crops are random windows."""

    def __init__(
        self, root: Path, encoder: Encoder, batch_size: int, val_batches: int, workers: int, seed: int
    ) -> None:
        super().__init__(val_batches if find_images(root / "val") else 0, workers)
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

    def for_workers(self) -> Self:
        twin = super().for_workers()
        twin.encoder = without_weights(self.encoder)  # for crops it only resizes and samples
        return twin

    def batch(self, split: str, rank: int, rank_count: int, step: int) -> Batch:
        rng, items = np.random.default_rng([self.seed, step]), self.items[split]
        chosen = rng.choice(len(items), self.batch_size, replace=self.batch_size > len(items))
        margins, mirrored = torch.zeros(self.batch_size, 4), torch.zeros(self.batch_size, dtype=torch.bool)
        if split == "train":
            margins = torch.from_numpy(rng.uniform(0, 0.2, (self.batch_size, 4))).float()
            mirrored = torch.from_numpy(rng.random(self.batch_size) < 0.5)
        extents = (torch.tensor([0, 0, 1, 1]) - margins).abs()
        windows = Windows(extents, extents).mirror(mirrored).split([1] * self.batch_size)
        samples, labels = [], []
        for position in range(rank, self.batch_size, rank_count):
            path, label = items[chosen[position]]
            pixels = self.encoder(torch.from_numpy(load_image(path)))["pixels"]
            samples.append(self.encoder.sample(pixels, windows[position]))
            labels.append(label)
        return {"samples": torch.cat(samples), "labels": torch.tensor(labels)}
