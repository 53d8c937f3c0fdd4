"""The settings of the method, gathered from the code that uses them. Their values are in conf/."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from rcnn.data.views import Augmentation
from rcnn.evaluation.scores import METRICS
from rcnn.finetune.module import ClassifierTraining
from rcnn.finetune.parts import PartTraining
from rcnn.finetune.sampler import BatchRecipe
from rcnn.model.backbone import Architecture
from rcnn.model.encoder import Precision
from rcnn.model.mask_head import MaskRules
from rcnn.model.refinement import EdgeRules
from rcnn.model.segments import Features
from rcnn.model.suppression import Suppression
from rcnn.model.tiling import Tiles
from rcnn.model.warp import Padding, WarpMode
from rcnn.ranges import Overlap, Side, one_of
from rcnn.solvers.calibration import Thresholds
from rcnn.solvers.ridge import RegressionSettings
from rcnn.solvers.svm import SvmSettings
from rcnn.solvers.svr import SvrSettings


@dataclass(frozen=True)
class BackboneSettings(Architecture):
    weights: str = "published"
    """The weights are `published`, `random`, or a file: the library's state dict, or the result of `rcnn pretrain`."""


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(ClassifierTraining, BatchRecipe):
    loss: dict[str, Any]
    """`loss._target_` names a class or function that takes logits and labels, and gives their mean loss."""


@dataclass(frozen=True, kw_only=True)
class PostprocessSettings(Suppression):
    second_pass: NonNegativeInt
    """This many of the best regressed boxes are scored and regressed again. With crops, that pass is not cached."""


@dataclass(frozen=True, kw_only=True)
class SegmentSettings(SvrSettings):
    features: Features
    """A segment is encoded by its box (`full`), by that with all else filled with the mean (`fg`), or by both."""
    count: PositiveInt
    """An image has this many segments, or `proposals.limit` if that is less."""
    duplicate_iou: Overlap
    """A segment whose mask overlaps that of a better-ranked one this much is dropped."""


@dataclass(frozen=True)
class EvaluationSettings:
    metric: Annotated[str, one_of(METRICS)]
    """mAP is by `voc07` (11 points at IoU 0.5), `voc12` (the area at IoU 0.5) or `coco` (IoU 0.5 to 0.95)."""


@dataclass(frozen=True)
class NetworkSettings:
    backbone: BackboneSettings
    seed: NonNegativeInt
    """The new layers and the batches are drawn from this seed."""
    precision: Precision
    """`auto` uses bfloat16 on GPUs that have it, `mixed` also on CPUs that have it, and `float32` on neither.

    `int8` is `mixed`, and on a CPU a frozen transformer makes its shared maps in int8.
    """


@dataclass(frozen=True)
class Method(NetworkSettings):
    regions: Literal["crop", "shared"]
    """With `crop`, each window goes through the trunk. With `shared`, windows are sampled from one map of the image."""
    warp: WarpMode
    """`anisotropic` stretches a box, `isotropic_context` takes the square around it, and `isotropic` fills that in."""
    padding: Padding
    """A box has this many pixels of context around it in a 227 px crop. Other crop sizes keep the proportion."""
    mean: Literal["dataset", "region", "backbone"]
    """The colour that is subtracted is the mean of the training images, of each crop, or of the backbone's data."""
    image_size: Side
    """A shared map is made with the image's longer side at this length. Crops are cut from an image no larger."""
    min_object_size: PositiveInt | None
    """`image_size` is raised until nine in ten objects are this many pixels across, and half are 1.75 times that."""
    tiles: Tiles
    """Images are tiled where one pass cannot take them (`auto`), never (`off`), or at this many image pixels."""
    standardise: bool
    """If true, each channel of a shared map gets a mean of 0 and a variance of 1 over the training images."""
    classifier: Literal["svm", "softmax"]
    """Regions are scored by one SVM for each class, or by the fine-tuned network's own last layer."""
    refine: Literal["none", "edges"]
    """With `edges`, a small network moves the sides of the best detections onto their objects' edges."""
    masks: Literal["none", "head", "regions"]
    """With `head`, a small network gives each detection a mask. `regions` is the paper's scoring of segments."""
    learn_difficult: bool
    """If true, training images' `difficult` objects are positives, as in the released code."""
    init: str | None
    """Training starts from the detector of this run folder, and keeps its scale and views."""
    init_share: Overlap | Literal["auto"]
    """With `init`, training takes this share of the steps. `auto` is the share of new objects, and 0.35 at least."""
    views: Augmentation
    proposer_training: PartTraining
    refiner: EdgeRules
    refiner_training: PartTraining
    mask_head: MaskRules
    mask_training: PartTraining
    segments: SegmentSettings
    finetune: FinetuneSettings
    svm: SvmSettings
    bbox: RegressionSettings
    postprocess: PostprocessSettings
    thresholds: Thresholds
    evaluation: EvaluationSettings

    @property
    def trains_shared_map(self) -> bool:
        return self.regions == "shared" and self.finetune.train_trunk and self.finetune.steps != 0
