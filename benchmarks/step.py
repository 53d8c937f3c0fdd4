"""A fine-tuning step in the Trainer, loading and update included, against its own forward and backward pass."""

import statistics
import tempfile
import time

import pytorch_lightning as pl
import typer
from common import print_ratio, timed

import rcnn


class Stopwatch(pl.Callback):
    """Between two steps, this runs the bare pass on the batch that is loaded already."""

    def __init__(self) -> None:
        self.whole, self.bare, self.resumed = [], [], time.perf_counter()

    def on_train_batch_start(self, trainer, module, batch, index) -> None:
        self.whole.append(time.perf_counter() - self.resumed)
        module.zero_grad()
        self.bare.append(timed(lambda: module.measure(batch)[0]["loss"].backward())[0])
        self.resumed = time.perf_counter()

    def on_train_end(self, trainer, module) -> None:
        print_ratio({"a step": statistics.mean(self.whole[2:]), "the bare pass": statistics.mean(self.bare[2:])})
        raise typer.Exit  # the later stages are not needed


def main(overrides: list[str], steps: int = 12) -> None:
    with tempfile.TemporaryDirectory() as folder:
        finetune = {"steps": steps, "val_batches": 0}
        rcnn.train(*overrides, "trainer=cpu", callbacks=[Stopwatch()], finetune=finetune, run_dir=folder)


if __name__ == "__main__":
    typer.run(main)
