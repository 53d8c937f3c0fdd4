"""A fine-tuning step in the Trainer, loading and update included, against its own forward and backward pass."""

import statistics
import tempfile
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
import typer
from common import print_ratio, timed
from pytorch_lightning.loggers import CSVLogger

from rcnn.cli.assembly import dataset_from, experiment_from
from rcnn.cli.launch import compose, prepare_process
from rcnn.training import stages
from rcnn.training.datamodules import RegionDataModule
from rcnn.training.fitting import fit
from rcnn.training.module import RegionClassifier


class Stopwatch(pl.Callback):
    """Between two steps, runs the bare pass on the batch that is loaded already."""

    def __init__(self) -> None:
        self.whole, self.bare, self.resumed = [], [], time.perf_counter()

    def on_train_batch_start(self, trainer, module, batch, index) -> None:
        self.whole.append(time.perf_counter() - self.resumed)
        labels = batch["labels"] % module.classifier.out_features
        module.zero_grad()
        self.bare.append(timed(lambda: torch.nn.functional.cross_entropy(module(batch), labels).backward())[0])
        self.resumed = time.perf_counter()


def main(overrides: list[str], steps: int = 12) -> None:
    config, stopwatch = compose([*overrides, f"finetune.steps={steps}", "trainer=cpu"]), Stopwatch()
    prepare_process(config)
    with tempfile.TemporaryDirectory() as folder:
        experiment = experiment_from(config, dataset_from(config.data), Path(folder))
        experiment.open_store()
        stages.find_proposals(experiment)
        stages.cache_sources(experiment, 0)
        recipe, outputs = config.finetune, [*experiment.dataset.classes, "background"]
        module = RegionClassifier(experiment.encoder, outputs, recipe.positives + recipe.negatives, recipe, 0)
        recipe.val_batches = 0
        fit(module, RegionDataModule(experiment), [stopwatch], config.trainer, CSVLogger(folder), Path(folder, "c"))
    print_ratio({"a step": statistics.mean(stopwatch.whole[2:]), "the bare pass": statistics.mean(stopwatch.bare[2:])})


if __name__ == "__main__":
    typer.run(main)
