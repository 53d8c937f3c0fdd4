"""Where a run starts: from published weights, or with `init=RUN` from an earlier detector."""

import logging
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rcnn.data.records import Dataset, class_key
from rcnn.data.views import read_views
from rcnn.errors import RcnnError, refuse
from rcnn.finetune.module import RegionClassifier
from rcnn.finetune.optimisation import Optimisation
from rcnn.model.backbone import Architecture
from rcnn.model.detector import Detector
from rcnn.model.encoder import Encoder
from rcnn.model.mask_head import MaskHead
from rcnn.model.refinement import RefineEdges
from rcnn.model.stages import Encode, SoftmaxScore
from rcnn.pipeline.encoding import build_encoder
from rcnn.pipeline.job import Job
from rcnn.pipeline.settings import Method
from rcnn.pipeline.views import Views, kept_tiling, make_views, views_at
from rcnn.proposals.learned import LearnedProposer

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Optimisation)
M = TypeVar("M", bound=nn.Module)

VIEWS_FILE = "views.json"
_LEAST_SHARE = 0.35
_BOX_OUTPUTS = 4


def _shortened(settings: S, share: float) -> S:
    """Return the settings of a training that takes this share of the steps."""
    steps = settings.steps if settings.steps in ("auto", 0) else max(round(share * int(settings.steps)), 1)
    decay_every = max(round(share * settings.decay_every), 1)
    return replace(settings, steps=steps, auto_steps=share * settings.auto_steps, decay_every=decay_every)


def with_fewer_steps(method: Method, trainings: Sequence[str], share: float) -> Method:
    """Return the method in which each of the named trainings, such as "finetune", takes this share of its steps."""
    return replace(method, **{name: _shortened(getattr(method, name), share) for name in trainings})


class Start:
    """This is the usual start. The scale and the views are chosen from the data, and every new layer is random."""

    @property
    def learned_images(self) -> list[str]:
        """These are the digests of the images that the starting weights have been trained on."""
        return []

    def method(self, method: Method, dataset: Dataset) -> Method:
        return method

    def views(self, method: Method, dataset: Dataset) -> Views:
        return make_views(method, dataset)

    def encoder(self, method: Method, dataset: Dataset, views: Views, job: Job) -> Encoder:
        return build_encoder(method, dataset, views.tiling, job)

    def give_weights(self, part: nn.Module, classes: Sequence[str]) -> None:
        """Give a new part the weights that it starts from."""


class EarlierRun(Start):
    """This start keeps a detector's scale, views and weights, so that its images' cached maps stay valid."""

    def __init__(self, folder: Path, detector: Detector) -> None:
        self.folder, self.detector = folder, detector

    @property
    def learned_images(self) -> list[str]:
        return self.detector.images.get("train", [])

    def part(self, kind: type[M]) -> M | None:
        return next((part for part in self.detector.modules() if type(part) is kind), None)

    def check(self, method: Method) -> None:
        """Refuse settings that describe another network than the earlier one."""
        encoder = self.detector.encoder
        if not self.learned_images:
            raise RcnnError(f"init={self.folder} is too old to know its training images, which no test split may have")
        if encoder.is_int8 and method.finetune.train_trunk:
            raise RcnnError(f"the int8 trunk of init={self.folder} cannot be fine-tuned; give that run's own recipe")
        pairs = {"regions": (method.regions, encoder.kind)}
        for name in (field.name for field in fields(Architecture) if field.name != "dropout"):
            if name != "neck_width" or method.finetune.steps:
                pairs[f"backbone.{name}"] = getattr(method.backbone, name), getattr(encoder.backbone.architecture, name)
        problems = [f"{name} is {now}, but was {then}" for name, (now, then) in pairs.items() if now != then]
        refuse(problems, f"the settings, for init={self.folder} (give that run's recipe, such as experiment=fast)")

    def share_of_steps(self, dataset: Dataset) -> float:
        """This is the share of the training objects that are new to the detector, in their image or in their class."""
        learned, known = set(self.learned_images), set(map(class_key, self.detector.classes))
        is_known = np.array([class_key(name) in known for name in dataset.classes])
        is_old = np.concatenate([is_known[own.labels] & (own.digest in learned) for own in dataset.splits["train"]])
        return max(round(1 - float(is_old.mean()), 2), _LEAST_SHARE)

    def method(self, method: Method, dataset: Dataset) -> Method:
        """A network that starts from earlier weights takes fewer steps. Any other is trained in full."""
        share = self.share_of_steps(dataset) if method.init_share == "auto" else method.init_share
        log.info("  Start: from %s, at its scale, with %.0f%% of the steps.", self.folder, 100 * share)
        parts = {"proposer_training": LearnedProposer, "refiner_training": RefineEdges, "mask_training": MaskHead}
        names = [name for name, kind in parts.items() if self.part(kind)] + (["finetune"] if self.has_head else [])
        return with_fewer_steps(method, names, share)

    @property
    def has_head(self) -> bool:
        encode = self.part(Encode)
        return encode is not None and encode.layer != "pool5"

    def views(self, method: Method, dataset: Dataset) -> Views:
        file = self.folder / VIEWS_FILE
        kept = read_views(file) if file.is_file() else {}
        return views_at(kept_tiling(self.detector.tiling, dataset), method, dataset, kept)

    def encoder(self, method: Method, dataset: Dataset, views: Views, job: Job) -> Encoder:
        encoder = self.detector.encoder.to(job.device).requires_grad_()
        encoder.backbone.head_is_pretrained = self.has_head
        return encoder

    def _rows(self, classes: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return the new and the earlier numbers of the classes that both detectors have."""
        earlier = {class_key(name): label for label, name in enumerate(self.detector.classes)}
        pairs = [(label, earlier[class_key(name)]) for label, name in enumerate(classes) if class_key(name) in earlier]
        new, old = torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T
        return new, old

    @torch.no_grad()
    def give_weights(self, part: nn.Module, classes: Sequence[str]) -> None:
        """Classes are matched by name. The outputs of a new class keep their random weights."""
        new, old = self._rows(classes)
        if isinstance(part, RegionClassifier) and (score := self.part(SoftmaxScore)):
            for ours, theirs in [(part.classifier.weight, score.weight), (part.classifier.bias, score.bias)]:
                ours[new], ours[-1] = theirs[old].cpu(), theirs[-1].cpu()  # the background is last
        elif earlier := self.part(type(part)):
            state = {name: value.cpu() for name, value in earlier.state_dict().items()}
            for name, ours in part.state_dict().items():
                if isinstance(part, LearnedProposer) and name.startswith("outputs."):
                    theirs, state[name] = state[name], ours
                    if ours.shape[1:] == theirs.shape[1:]:
                        ours[:_BOX_OUTPUTS], ours[_BOX_OUTPUTS + new] = (
                            theirs[:_BOX_OUTPUTS],
                            theirs[_BOX_OUTPUTS + old],
                        )
            try:
                part.load_state_dict(state)
            except RuntimeError as error:
                kind = type(part).__name__
                raise RcnnError(
                    f"the {kind} of init={self.folder} has another width; give that run's recipe"
                ) from error
