"""`rcnn detect` on one image as a whole process, against importing torch and torchvision plus one warm detection."""

import subprocess
import sys
from pathlib import Path

import typer
from common import print_ratio, side_by_side

from rcnn import Detector


def python(*arguments) -> None:
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def main(detector: Path, image: Path) -> None:
    loaded = Detector.load(detector)
    loaded(image)
    contenders = {
        "rcnn detect": lambda _: python("-m", "rcnn", "detect", detector, image, "--device", "cpu"),
        "the floor": lambda _: (python("-c", "import torch, torchvision"), loaded(image)),
    }
    print_ratio(side_by_side(contenders, range(3)))


if __name__ == "__main__":
    typer.run(main)
