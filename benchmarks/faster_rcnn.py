"""torchvision's Faster R-CNN, trained from ImageNet weights for a given wall time and scored by our evaluator.

The recipe is chosen for a few minutes on a CPU: ResNet-18 with a narrow FPN from stride 8, frozen BatchNorm and stem,
and AdamW with warm-up and a cosine decay over the time allowed. The working scale and the anchors follow the training
objects' sizes in pixels. It trains on mirrored, rescaled crops of the training and validation images, and detects on
whole images. All of the time allowed goes to training steps: starting and testing come on top.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from pathlib import Path
from typing import Annotated

import numpy as np
import timm
import torch
import torchvision
import typer
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import box_area

from rcnn.boxes import clip, has_area, mirror
from rcnn.data.formats import open_data
from rcnn.data.images import load_image, resize
from rcnn.data.labels import targets
from rcnn.data.records import Record
from rcnn.data.splits import Splits, load_splits
from rcnn.evaluation.scores import score
from rcnn.evaluation.voc import Results
from rcnn.files import write_json
from rcnn.pipeline.run_folder import read_config
from rcnn.regions import as_arrays
from rcnn.reports.tables import print_ap

SMALLEST_CLASS_SIDE = 32
LEAST_CROP = 384
CROPS_PER_STEP = 2
SCALE_JITTER = 1.2
AROUND_AN_OBJECT = 0.8
"""This share of the crops is placed on an object, because most of an aerial frame is empty."""
LEAST_VISIBLE = 0.4


@dataclass(frozen=True)
class Plan:
    """These settings follow from the training objects. Lengths are in pixels at the working scale."""

    scale: float
    crop: int
    first_anchor: float
    aspect_ratios: tuple[float, ...]
    most_objects: int

    @staticmethod
    def of(records: Sequence[Record]) -> "Plan":
        boxes, labels = (torch.cat(column).numpy() for column in zip(*map(targets, records), strict=True))
        widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
        sides = np.sqrt(widths * heights)
        smallest_class = min(np.median(sides[labels == label]) for label in np.unique(labels))
        scale = min(SMALLEST_CLASS_SIDE / float(smallest_class), 2)
        small, large = (scale * np.percentile(sides, [5, 99])).tolist()
        return Plan(
            scale=scale,
            crop=max(LEAST_CROP, 32 * math.ceil(1.5 * large / 32)),
            first_anchor=max(small, large / 2**3.5),  # the last anchor is 2 ** 3.5 times the first
            aspect_ratios=tuple(np.percentile(heights / widths, [10, 50, 90]).tolist()),
            most_objects=max(len(record.labels) for record in records),
        )


class InBfloat16(nn.Module):
    """This runs a network in bfloat16 and returns float32. Autocast on the whole model would round the boxes too."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return tree_map(Tensor.float, self.network(inputs))


def build(class_count: int, plan: Plan, *, bfloat16: bool) -> FasterRCNN:
    resnet = torchvision.models.resnet18()
    resnet.load_state_dict(timm.create_model("resnet18.tv_in1k", pretrained=True).state_dict())
    for frozen in (resnet.conv1, resnet.layer1, *(m for m in resnet.modules() if isinstance(m, nn.BatchNorm2d))):
        frozen.requires_grad_(requires_grad=False)
    anchors = tuple((plan.first_anchor * 2**level, plan.first_anchor * 2 ** (level + 0.5)) for level in range(4))
    proposals = max(1000, 30 * plan.most_objects)
    model = FasterRCNN(
        BackboneWithFPN(resnet, {"layer2": "0", "layer3": "1", "layer4": "2"}, [128, 256, 512], 96),
        class_count + 1,
        rpn_anchor_generator=AnchorGenerator(anchors, (plan.aspect_ratios,) * 4),
        rpn_pre_nms_top_n_train=400,
        rpn_post_nms_top_n_train=300,
        rpn_pre_nms_top_n_test=proposals,
        rpn_post_nms_top_n_test=proposals,
        box_batch_size_per_image=64,
        box_positive_fraction=0.5,
        box_score_thresh=0.001,
        box_detections_per_img=max(500, 5 * plan.most_objects),
    )
    model.transform.resize = lambda image, target: (image, target)  # images arrive at the working scale
    if bfloat16:
        model.backbone, model.rpn.head = InBfloat16(model.backbone), InBfloat16(model.rpn.head)
        model.roi_heads.box_head = InBfloat16(model.roi_heads.box_head)
    return model.to(memory_format=torch.channels_last)


@lru_cache(maxsize=512)
def decoded(record: Record) -> np.ndarray:
    return load_image(record.file)


def rescaled(image: np.ndarray, scale: float) -> tuple[Tensor, Tensor]:
    """Return the image as torchvision takes it, and the four factors that take a box there."""
    height, width = image.shape[:2]
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    pixels = torch.from_numpy(resize(image, size)).permute(2, 0, 1) / 255
    return pixels, torch.tensor([size[0] / width, size[1] / height] * 2)


def random_crop(record: Record, plan: Plan, rng: np.random.Generator) -> tuple[Tensor, dict[str, Tensor]]:
    """Return a crop at about the working scale, and the objects of which enough is inside it."""
    boxes, labels = targets(record)
    scale = plan.scale * SCALE_JITTER ** rng.uniform(-1, 1)
    window = np.minimum(int(plan.crop / scale), record.size)
    room = record.size - window
    if len(boxes) and rng.random() < AROUND_AN_OBJECT:
        centre = boxes[rng.integers(len(boxes))].reshape(2, 2).mean(dim=0).numpy()
        corner = (centre - window * rng.uniform(0.1, 0.9, 2)).clip(0, room)
    else:
        corner = rng.integers(room + 1)
    (left, top), (width, height) = corner.astype(int).tolist(), window.tolist()

    inside = clip(boxes - torch.tensor([left, top] * 2), (width, height))
    kept = has_area(inside) & (box_area(inside) >= LEAST_VISIBLE * box_area(boxes))
    pixels, factors = rescaled(decoded(record)[top : top + height, left : left + width], scale)
    boxes = inside[kept] * factors
    if rng.random() < 0.5:
        pixels, boxes = pixels.flip(2), mirror(boxes, pixels.shape[2])
    return pixels, {"boxes": boxes, "labels": labels[kept] + 1}  # torchvision's class 0 is the background


def train(model: FasterRCNN, records: Sequence[Record], plan: Plan, seconds: float, lr: float) -> int:
    """Train until the time is up, and return the number of steps."""
    model.train()
    model.backbone.eval()  # BatchNorm keeps ImageNet's statistics
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr, fused=True)
    rng, start, steps = np.random.default_rng(0), time.perf_counter(), 0
    while (done := (time.perf_counter() - start) / seconds) < 1:
        steps += 1
        crops = [random_crop(records[index], plan, rng) for index in rng.integers(len(records), size=CROPS_PER_STEP)]
        images, objects = map(list, zip(*crops, strict=True))
        optimizer.param_groups[0]["lr"] = lr * min(steps / 20, 1) * (1 + math.cos(math.pi * done)) / 2
        optimizer.zero_grad()
        sum(model(images, objects).values()).backward()
        optimizer.step()
    return steps


@torch.no_grad()
def detect(model: FasterRCNN, record: Record, plan: Plan) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    pixels, factors = rescaled(load_image(record.file), plan.scale)
    labels, scores, boxes = as_arrays(model.eval()([pixels])[0])
    return labels - 1, scores, boxes / factors.numpy()


def splits_of(run: Path) -> Splits:
    config = read_config(run)["data"]
    return Splits(**{field.name: config[field.name] for field in fields(Splits)})


def main(
    data: Path,
    seconds: Annotated[float, typer.Argument(min=1)],
    like: Annotated[Path | None, typer.Option(help="Divide the images as this run of rcnn did.")] = None,
    json: Annotated[Path | None, typer.Option(help="Write the scores to this file.")] = None,
    lr: float = 3e-4,
    bfloat16: Annotated[bool, typer.Option(help="Default: if the CPU has it.")] = torch.cpu._is_avx512_bf16_supported(),
) -> None:
    dataset = load_splits(open_data(data), splits_of(like) if like else Splits())
    records, test = dataset.splits["train"] + dataset.splits["val"], dataset.splits["test"]
    plan = Plan.of(records)
    print(f"{len(records)} training images, {len(test)} test images, {plan}")
    torch.manual_seed(0)
    model = build(len(dataset.classes), plan, bfloat16=bfloat16)
    steps = train(model, records, plan, seconds, lr)
    print(f"{steps} steps of {CROPS_PER_STEP} crops in {seconds:g} s")

    scores = score(Results.of([detect(model, record, plan) for record in test]), test, dataset.classes)
    print_ap(dataset.classes, {"AP": scores})
    if json:
        write_json(json, scores.as_json() | {"steps": steps})


if __name__ == "__main__":
    typer.run(main)
