"""From every region's scores and boxes for every class to a few detections."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn.functional import logsigmoid

from rcnn.boxes import has_area, nms_by_class, paired_iou
from rcnn.model.encoder import Encoder
from rcnn.model.stages import MARGIN_LOG_ODDS, Stage, weakened
from rcnn.parts import Maps
from rcnn.ranges import Fraction, Positive, ProperFraction
from rcnn.regions import Regions

_FULL_SUPPORT = math.log(200)  # more votes than this add nothing, so a confidence is never raised


@dataclass(frozen=True, kw_only=True)
class Suppression:
    nms_iou: Fraction = 0.3
    """A box is dropped if it overlaps a better box of its class by more than this."""
    refine_first: bool = True
    """If true, the regressed boxes are compared, as in the released code. If false, the proposals are."""
    vote_iou: ProperFraction | None = None
    """A kept box becomes the weighted mean of the boxes that overlap it this much. This is called voting."""
    support: Fraction = 0.0
    """With voting, a box's confidence is multiplied by the sum of its votes to this power."""
    soft_nms: Positive | None = None
    """With this σ, a box's confidence is multiplied by exp(−IoU² / σ) for each better box of its class."""
    per_class: PositiveInt | None = None
    """This many of an image's best boxes of each class enter suppression. With null, all do."""
    candidates: PositiveInt | None = None
    """This many of an image's best pairs of a region and a class enter suppression. With null, all do."""
    max_detections: PositiveInt = 2000
    """At most this many detections of an image leave suppression."""


@dataclass(eq=False)
class Suppress(Stage):
    kind = "suppress"

    rules: Suppression

    def forward(self, regions: Regions, maps: Maps, encoder: Encoder) -> Regions:
        rules = self.rules
        if rules.per_class is not None:
            places = regions.class_scores.argsort(dim=0, descending=True).argsort(dim=0)
            regions = regions.replace(class_scores=regions.class_scores.where(places < rules.per_class, -torch.inf))
        candidates = best_pairs(regions, rules.candidates)
        compared = candidates.boxes if rules.refine_first else candidates.proposals
        rows = nms_by_class(compared, candidates.scores, candidates.labels, rules.nms_iou)
        torch._check(rows.shape[0] <= compared.shape[0])  # an exporter cannot know this
        kept = candidates[rows]
        kept = kept[kept.scores > -torch.inf]  # which leaves out boxes with no area, and classes that were not learned
        if rules.vote_iou is not None:
            kept = vote(kept, candidates, rules.vote_iou, rules.support)
        if rules.soft_nms is not None:
            kept = soften(kept, rules.soft_nms)
        return Regions(kept.boxes, scores=kept.scores, labels=kept.labels).best_first()[: rules.max_detections]


def best_pairs(regions: Regions, limit: int | None) -> Regions:
    """Return a row for each of the best pairs of a region and a class, with the `proposals` that they came from."""
    class_count = regions.class_scores.shape[1]
    scores = regions.class_scores.masked_fill(~has_area(regions.class_boxes), -torch.inf).flatten()
    scores, pairs = scores.topk(scores.shape[0] if limit is None else torch.sym_min(limit, scores.shape[0]))
    rows, labels = pairs // class_count, pairs % class_count
    return Regions(regions.class_boxes[rows, labels], scores=scores, labels=labels, proposals=regions.boxes[rows])


def neighbours(first: Regions, second: Regions) -> tuple[Tensor, Tensor, Tensor]:
    """Find the pairs of boxes that overlap and are of one class. Return the rows of both, and their IoUs."""
    x1, y1, x2, y2 = first.boxes.T[:, :, None]
    u1, v1, u2, v2 = second.boxes.T.contiguous()
    touch = (first.labels[:, None] == second.labels) & (x1 < u2) & (u1 < x2) & (y1 < v2) & (v1 < y2)
    rows, others = touch.nonzero().unbind(1)
    return rows, others, paired_iou(first.boxes[rows], second.boxes[others])


def vote(kept: Regions, voters: Regions, min_iou: float, support: float) -> Regions:
    """Move each kept box to the mean of the voters at IoU ≥ `min_iou`, weighted by their confidence."""
    rows, others, ious = neighbours(kept, voters)
    rows, others = rows[ious >= min_iou], others[ious >= min_iou]
    log_votes = logsigmoid(MARGIN_LOG_ODDS * voters.scores[others])
    largest = torch.full_like(kept.scores, -torch.inf).scatter_reduce(0, rows, log_votes, "amax")
    votes = (log_votes - largest[rows]).exp()  # relative to the largest, so that they cannot all round to 0
    totals = torch.zeros_like(kept.scores).index_add(0, rows, votes)
    sums = torch.zeros_like(kept.boxes).index_add(0, rows, votes[:, None] * voters.boxes[others])
    log_factors = support * (largest + totals.log() - _FULL_SUPPORT).clamp(max=0)
    return kept.replace(boxes=sums / totals[:, None], scores=weakened(kept.scores, log_factors))


def soften(kept: Regions, sigma: float, by: Literal["sum", "amax"] = "sum") -> Regions:
    """Lower each box's confidence by its overlaps with earlier boxes of its class: all of them, or the greatest."""
    rows, others, ious = neighbours(kept, kept)
    penalties = torch.where(others < rows, ious.square() / sigma, 0)
    totals = torch.zeros_like(kept.scores).scatter_reduce(0, rows, penalties, by)
    return kept.replace(scores=weakened(kept.scores, -totals))
