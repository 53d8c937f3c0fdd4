"""One image, file to boxes: trained detectors against the textbook pipeline and torchvision's Faster R-CNNs."""

from pathlib import Path

import torch
import torchvision
import typer
from common import in_float32, records_of, side_by_side
from textbook import Textbook

from rcnn import Detector
from rcnn.reports.tables import print_table


def faster_rcnn(name: str):
    model = torchvision.models.get_model(name, weights=None, weights_backbone=None).eval()
    return torch.no_grad()(lambda path: model([torchvision.io.decode_image(str(path), "RGB") / 255]))


def main(data: Path, runs: list[Path], split: str = "minival", images: int = 8) -> None:
    warm_up, *paths = (record.file for record in records_of(data, split)[: images + 1])
    rivals = {name: faster_rcnn(name) for name in ("fasterrcnn_resnet50_fpn", "fasterrcnn_mobilenet_v3_large_fpn")}
    ours = {}
    for run in runs:
        ours[run.name], ours[f"{run.name}, float32"] = Detector.load(run), in_float32(run)
    side_by_side(ours | rivals, [warm_up])
    rivals["textbook"] = Textbook()
    seconds = side_by_side(ours | rivals, paths)
    rows = ([name, own, *(f"{seconds[rival] / own:.1f}×" for rival in rivals)] for name, own in seconds.items())
    print_table(["", "seconds", *(f"against {rival}" for rival in rivals)], rows)


if __name__ == "__main__":
    typer.run(main)
