"""Everything that one run is given, and what its stages have produced so far."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rcnn.data.images import load_image, shrink
from rcnn.data.records import Dataset, Record
from rcnn.detector import Detector
from rcnn.evaluation.scores import Scores
from rcnn.evaluation.voc import Results
from rcnn.model.encoder import RegionEncoder
from rcnn.model.linear import LinearModels
from rcnn.model.postprocess import Postprocess
from rcnn.progress import track
from rcnn.proposals.search import Search
from rcnn.proposals.stored import StoredProposals
from rcnn.training.cache import Cache, Key, digest
from rcnn.training.module import Optimisation
from rcnn.training.ridge import RegressionSettings
from rcnn.training.sampler import BatchRecipe
from rcnn.training.store import RegionStore
from rcnn.training.svm import MiningRound, SvmSettings


@dataclass
class FinetuneSettings(Optimisation, BatchRecipe):
    pass


@dataclass(frozen=True)
class Outcome:
    """Detections on a split, and their scores."""

    results: Results
    scores: Scores


@dataclass
class History:
    seconds: dict[str, float] = field(default_factory=dict)
    mining: list[MiningRound] = field(default_factory=list)


@dataclass(eq=False)
class Experiment:
    dataset: Dataset
    proposer: Search | StoredProposals
    encoder: RegionEncoder
    finetune: FinetuneSettings
    svm: SvmSettings
    softmax: bool
    bbox: RegressionSettings
    postprocess: Postprocess
    metric: str
    cache: Cache
    run_dir: Path
    seed: int
    workers: int

    proposals: dict[Record, Tensor] = field(default_factory=dict, init=False)
    store: RegionStore = field(init=False)
    history: History = field(default_factory=History, init=False)
    outcomes: dict[str, Outcome] = field(default_factory=dict, init=False)
    unrefined: dict[str, Outcome] = field(default_factory=dict, init=False)
    """The same splits without regression."""

    def __post_init__(self) -> None:
        self.tuned_weights = self._tuned_weights_key()

    @property
    def records(self) -> list[Record]:
        return list(dict.fromkeys(record for split in self.dataset.splits.values() for record in split))

    @property
    def trains_shared_map(self) -> bool:
        return self.encoder.encoding.regions == "shared" and self.finetune.train_trunk

    @property
    def threads(self) -> int:
        """For encoding images. A GPU needs several to keep it fed; on a CPU the network takes every core."""
        return 1 if self.encoder.device.type == "cpu" else min(self.workers, 4)

    @cached_property
    def labels_digest(self) -> str:
        records = self.dataset.splits["train"]
        parts = (part for r in records for part in (r.digest, r.boxes, r.labels, r.difficult, r.crowd))
        return digest(self.dataset.classes, *parts)

    def _tuned_weights_key(self) -> Key:
        proposer, backbone = self.proposer, self.encoder.backbone
        proposals: list[object] = [proposer]
        if isinstance(proposer, StoredProposals):
            proposals = [proposer.of(record.file, record.size) for record in self.dataset.splits["train"]]
        settings = vars(self.finetune) | dict.fromkeys(["val_every", "val_batches", "checkpoint_every"])
        network = backbone.state_dict(), backbone.architecture, self.encoder.encoding
        return Key("weights", digest(*network, self.labels_digest, *proposals, settings, self.seed))

    def open_store(self) -> None:
        """Call whenever the encoder's weights or device have changed."""
        self.store = RegionStore(self.cache, self.encoder, self.proposals, self.svm.layer, self.bbox.min_iou)

    @cached_property
    def detector(self) -> Detector:
        """Its linear models start at zero, and the stages fill them in."""
        dataset, backbone, layer = self.dataset, self.encoder.backbone, self.svm.layer
        linear = LinearModels(len(dataset.classes), layer, backbone.width(layer), backbone.width("pool5"), self.softmax)
        linear.learned[:] = linear.learned.new_tensor(dataset.object_counts("train") > 0)
        search = self.proposer if isinstance(self.proposer, Search) else None
        return Detector(dataset.classes, dataset.category_ids, search, self.encoder, linear, self.postprocess)


def mean_colour(records: list[Record], cache: Cache) -> tuple[float, ...]:
    """The mean RGB of the images, in whole levels so that one more image seldom changes it."""

    def compute() -> dict[str, Tensor]:
        means = [shrink(load_image(r.file), 64).mean(axis=(0, 1)) for r in track(records, "Measuring the mean")]
        return {"mean": torch.from_numpy(np.mean(means, axis=0).round())}

    return tuple(
        cache.get(Key("fits", digest("mean", [record.digest for record in records])), compute)["mean"].tolist()
    )
