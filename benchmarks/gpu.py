"""Check a device's detections against the CPU's, and time each stage on it.

With no arguments this needs no data and no network: it uses the paper's per-crop AlexNet with random weights, and
2,000 proposals on generated images. `--detector` and `--images` measure a real one on real photos.
"""

import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch
import typer
from common import timed

from rcnn import Detector
from rcnn.data.demo import draw_scene
from rcnn.data.images import find_images, load_image
from rcnn.model.backbone import Architecture
from rcnn.model.encoder import CropEncoder, Encoding
from rcnn.model.stages import Calibrate, Encode, Regress, Score
from rcnn.model.suppression import Suppress, Suppression
from rcnn.model.zoo import build_backbone
from rcnn.proposals.selective import SelectiveSearch
from rcnn.reports.tables import print_table

TOP = 20


def untrained_paper_detector(proposals: int) -> Detector:
    torch.manual_seed(0)
    encoder = CropEncoder(build_backbone(Architecture("alexnet"), "random"), Encoding(mean=(120, 115, 105)))
    for parameter in encoder.parameters():
        if parameter.ndim > 1:
            torch.nn.init.kaiming_normal_(parameter)  # or the signal fades, and every region scores alike
    score, regress = Score(20, 4096), Regress(20, 9216)
    score.weight.normal_(std=0.005)
    regress.weight.normal_(std=0.0003)
    stages = [Encode("fc7"), score, regress, Suppress(Suppression()), Calibrate(20)]
    search = SelectiveSearch(size=500, fixed_width=True, min_size=20, limit=proposals)
    return Detector(encoder, search, stages, list(map(str, range(20))))


def generated_images(folder: Path, count: int) -> list[Path]:
    """Mosaics of nine scenes, busy enough for 2,000 proposals."""
    rng = np.random.default_rng(0)
    for index in range(count):
        mosaic = np.vstack([np.hstack([draw_scene(rng)[0] for _ in range(3)]) for _ in range(3)])
        cv2.imwrite(str(folder / f"{index}.jpg"), cv2.resize(mosaic, (500, 375)))
    return find_images(folder)


def agreement(expected, found) -> float:
    """The share of the CPU's best detections that the device has too, within a pixel or so and 0.02."""
    best = {key: value[:TOP] for key, value in expected.items()}
    same = (best["labels"][:, None] == found["labels"]) & ((best["scores"][:, None] - found["scores"]).abs() < 0.02)
    return (same & (torch.cdist(best["boxes"], found["boxes"], p=torch.inf) < 1.5)).any(dim=1).float().mean().item()


@torch.no_grad()
def stage_seconds(detector: Detector, paths: list[Path]) -> dict[str, float]:
    totals = defaultdict(float)

    def stage(name, work, *arguments):
        seconds, result = timed(work, *arguments)
        seconds += timed(torch.cuda.synchronize)[0] if detector.device.type == "cuda" else 0
        totals[name] += seconds / len(paths)
        return result

    for path in paths:
        image = torch.from_numpy(stage("read", load_image, path)).to(detector.device)
        maps = stage("maps", detector.encoder, image)
        regions = stage("propose", detector.proposer, image, maps)
        for part in detector.stages:
            regions = stage(part.kind, part, regions, maps, detector.encoder)
    return totals


def main(
    detector: Path | None = None,
    images: Path | None = None,
    count: int = 100,
    proposals: int = 2000,
    device: str = "cuda",
) -> None:
    model = Detector.load(detector) if detector else untrained_paper_detector(proposals)
    with tempfile.TemporaryDirectory() as folder:
        paths = find_images(images)[:count] if images else generated_images(Path(folder), count)
        own_precision, shares = model.encoder.encoding.precision, {}
        model.encoder.encoding = replace(model.encoder.encoding, precision="float32")
        model.to(device).to("cpu")  # fail now if there is no such device
        expected = model(paths[:2], 0)
        for precision in ("float32", own_precision):
            model.encoder.encoding = replace(model.encoder.encoding, precision=precision)
            shares[precision] = np.mean(list(map(agreement, expected, model.to(device)(paths[:2], 0))))
            print(f"precision={precision}: {shares[precision]:.0%} of the CPU's top {TOP} detections are found")
        print_table(["stage", "seconds an image"], stage_seconds(model, paths).items())
        rate, boxes = len(paths) / timed(model, paths)[0], len(model.propose(paths[0])[1])
        print(f"{rate:.1f} images a second on {device}, file to boxes, with {boxes} proposals")
    sys.exit(0 if shares["float32"] >= 0.9 else "the device disagrees with the CPU")


if __name__ == "__main__":
    typer.run(main)
