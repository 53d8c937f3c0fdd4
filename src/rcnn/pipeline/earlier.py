"""What a later piece of work takes from an earlier detector, so that the cached maps stay valid."""

from copy import deepcopy
from dataclasses import replace
from typing import TypeVar

from rcnn.finetune.optimisation import Optimisation
from rcnn.model.encoder import Encoder
from rcnn.pipeline.encoding import backbone_for
from rcnn.pipeline.settings import Method

S = TypeVar("S", bound=Optimisation)


def with_new_head(encoder: Encoder, method: Method) -> Encoder:
    """Return a copy that gives the same maps, with a neck and a head that have seen none of the labels."""
    copy, new = deepcopy(encoder), backbone_for(method)
    copy.backbone.neck, copy.backbone.head = new.neck, new.head
    return copy.to(encoder.device)


def shortened(settings: S, share: float) -> S:
    """Return the settings of a training that takes this share of the steps, and measures no validation loss."""
    steps = settings.steps if settings.steps in ("auto", 0) else max(round(share * int(settings.steps)), 1)
    decay_every = max(round(share * settings.decay_every), 1)
    return replace(
        settings, steps=steps, auto_steps=share * settings.auto_steps, decay_every=decay_every, val_batches=0
    )
