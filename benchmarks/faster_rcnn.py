"""torchvision's Faster R-CNN, trained from ImageNet weights for a given wall time and scored by our evaluator.

The recipe is chosen for a CPU: ResNet-18 with a narrow FPN from stride 8, frozen BatchNorm and stem, images at
their own size, mirroring, and AdamW with warm-up and a cosine decay over the time allowed. All of that time goes
to training steps, on the whole training split.
"""

import math
import time
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
import typer
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN

from rcnn.boxes import mirror
from rcnn.data.formats import open_data
from rcnn.data.images import load_image
from rcnn.data.labels import targets
from rcnn.data.loading import load_dataset
from rcnn.evaluation.scores import score
from rcnn.evaluation.voc import Results
from rcnn.regions import as_arrays
from rcnn.reports.tables import print_ap


def build(class_count: int, size: tuple[int, int]) -> FasterRCNN:
    resnet = torchvision.models.resnet18(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    resnet.load_state_dict(timm.create_model("resnet18.tv_in1k", pretrained=True).state_dict())
    for frozen in (resnet.conv1, resnet.layer1):
        frozen.requires_grad_(False)
    return FasterRCNN(
        BackboneWithFPN(resnet, {"layer2": "0", "layer3": "1", "layer4": "2"}, [128, 256, 512], 96),
        class_count + 1,
        min_size=min(size),
        max_size=max(size),
        rpn_anchor_generator=AnchorGenerator(((32,), (64,), (128,), (256,)), ((0.5, 1, 2),) * 4),
        rpn_post_nms_top_n_train=500,
        box_batch_size_per_image=128,
        box_score_thresh=0.001,
    ).to(memory_format=torch.channels_last)


def pixels_of(record) -> torch.Tensor:
    return torch.from_numpy(load_image(record.file)).permute(2, 0, 1) / 255


def main(data: Path, seconds: float, train: str = "trainval", test: str = "test", lr: float = 3e-4) -> None:
    dataset, rng = load_dataset(open_data(data), [train, test]), np.random.default_rng(0)
    records = dataset.splits[train]
    torch.manual_seed(0)
    model = build(len(dataset.classes), records[0].size)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr, fused=True)
    start, steps = time.perf_counter(), 0
    while (done := (time.perf_counter() - start) / seconds) < 1:
        record, steps = records[rng.integers(len(records))], steps + 1
        image, (boxes, labels) = pixels_of(record), targets(record)
        if rng.random() < 0.5:
            image, boxes = image.flip(2), mirror(boxes, record.size[0])
        optimizer.param_groups[0]["lr"] = lr * min(steps / 20, 1) * (1 + math.cos(math.pi * done)) / 2
        optimizer.zero_grad()
        sum(model([image], [{"boxes": boxes, "labels": labels + 1}]).values()).backward()
        optimizer.step()

    with torch.no_grad():
        found = Results.of([as_arrays(model.eval()([pixels_of(record)])[0]) for record in dataset.splits[test]])
    print(f"{steps} steps of one image in {seconds:g} s")
    print_ap(
        dataset.classes,
        {"AP": score(found._replace(labels=found.labels - 1), dataset.splits[test], dataset.classes)},
    )


if __name__ == "__main__":
    typer.run(main)
