"""The paper's per-crop AlexNet, file to boxes, in float32 and int8, against the textbook pipeline on as many boxes."""

from functools import partial
from pathlib import Path

import torch
import typer
from common import print_ratio, records_of, side_by_side, timed
from gpu import untrained_paper_detector
from textbook import Textbook
from torch.utils.flop_counter import FlopCounterMode


def matrix_product_rate() -> float:
    """float32 operations a second: the better of the BLAS and of oneDNN, which runs the convolutions."""
    square = torch.randn(4096, 4096)
    pixels, kernel = square.view(1, 64, 64, 4096).permute(0, 3, 1, 2), square.view(4096, 4096, 1, 1)
    products = partial(torch.mm, square, square), partial(torch.conv2d, pixels, kernel)
    return 2 * 4096**3 / min(timed(product)[0] for product in products * 3)


def main(data: Path, split: str = "minival", images: int = 3) -> None:
    paths = [record.file for record in records_of(data, split)[:images]]
    detectors = {"float32": untrained_paper_detector(2000), "int8": untrained_paper_detector(2000).quantise(paths)}
    textbook = Textbook()
    counts = {path: min(len(textbook.propose(path)[1]), len(detectors["int8"].propose(path)[1])) for path in paths}

    def detect(detector, path):
        detector.proposer.limit = counts[path]
        return detector(path)

    contenders = {name: partial(detect, detector) for name, detector in detectors.items()}
    seconds = side_by_side(contenders | {"the textbook": lambda path: textbook(path, counts[path])}, paths)
    print_ratio(seconds)
    with FlopCounterMode(display=False) as counter:
        detectors["float32"](paths[0], proposals=torch.tensor([[0.0, 0, 50, 50]]))
    boxes, peak = sum(counts.values()) / len(paths), matrix_product_rate()
    rate = counter.get_total_flops() * boxes / seconds["float32"]
    print(f"{boxes:.0f} boxes an image. float32: {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of a matrix product's.")


if __name__ == "__main__":
    typer.run(main)
