"""The parts that a detector file may name, and how they are described in it."""

from typing import Any, TypeVar

from rcnn.model.encoder import CropEncoder, SharedEncoder
from rcnn.model.mask_head import MaskHead
from rcnn.model.refinement import RefineEdges
from rcnn.model.segments import EncodeSegments, PickSegments
from rcnn.model.stages import Calibrate, Encode, Fuse, Regress, Score, SoftmaxScore, TwoPasses
from rcnn.model.storage import StoredPart
from rcnn.model.suppression import Suppress
from rcnn.parts import Part
from rcnn.proposals.base import Proposer
from rcnn.proposals.learned import LearnedProposer
from rcnn.proposals.opencv import OpenCVSearch
from rcnn.proposals.segments import SegmentSearch
from rcnn.proposals.selective import SelectiveSearch
from rcnn.proposals.stored import GivenProposals

P = TypeVar("P", bound=Part)

PARTS: list[type[Part]] = [
    *(CropEncoder, SharedEncoder),
    *(SelectiveSearch, OpenCVSearch, LearnedProposer, GivenProposals),
    *(Encode, Score, SoftmaxScore, Fuse, Regress, TwoPasses, Suppress, RefineEdges, Calibrate, MaskHead),
    *(SegmentSearch, EncodeSegments, PickSegments),
]


def stored_proposer(proposer: Proposer) -> Proposer:
    """A user's own proposer is only named in the file, for the sake of messages."""
    return proposer if type(proposer) in PARTS else GivenProposals(f"the proposer {type(proposer).__name__}")


def describe(part: Any) -> StoredPart:
    if type(part) not in PARTS:
        raise TypeError(f"a detector file can hold {type(part).__name__} once it is in rcnn.model.catalogue.PARTS")
    return StoredPart(part.kind, part.settings(), list(map(describe, part.parts)))


def rebuild(stored: StoredPart, role: type[P]) -> P:
    kinds = {part.kind: part for part in PARTS if issubclass(part, role)}
    if stored.kind not in kinds:
        raise ValueError(f"this rcnn has no part of the kind {stored.kind!r}; a newer one may")
    part = kinds[stored.kind].from_settings(stored.settings)
    part.parts.extend(rebuild(inner, role) for inner in stored.parts)
    return part
