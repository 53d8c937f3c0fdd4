"""What a researcher can add with no edit to the package."""

import csv
import subprocess
import sys

import pytest
import pytorch_lightning as pl
import torch
from helpers import REPO, TINY, assert_saved_as_scored, metrics, rcnn, train, write
from torch import nn
from torchvision.ops import box_iou

import rcnn as package
from rcnn import Detector, Proposer, RcnnError, Regions
from rcnn.cli.launch import compose
from rcnn.cli.train import run


def logged(folder, name):
    with max(folder.glob("logs/*/metrics.csv")).open() as stream:
        return [float(row[name]) for row in csv.DictReader(stream) if row.get(name)]


def test_the_example_adds_a_callback_a_loss_and_a_proposer(learns, blocks, tmp_path):
    command = [sys.executable, REPO / "examples/own_parts.py", *learns, "+proposals.sides=[24,32,40]", "run_dir=run"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "objects in the first test image" in output
    assert metrics(tmp_path / "run")["map"] > 0.8 and min(logged(tmp_path / "run", "train/gradient_norm")) > 0
    with pytest.raises(RcnnError, match=r"SlidingWindows.*proposer="):
        Detector.load("run")(next(blocks.glob("test/*.png")))


class Steps(pl.Callback):
    def __init__(self):
        self.clipping = []

    def on_train_batch_end(self, trainer, *_):
        self.clipping.append(trainer.gradient_clip_val)


def test_train_takes_settings_trainer_arguments_and_callbacks_and_returns_the_run(run_dir, tmp_path):
    settings = {"finetune": {"steps": 3}, "trainer": {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}}
    for _ in range(2):  # a callback sees training, even if the same weights are cached
        steps = Steps()
        finished = package.train(*TINY, callbacks=[steps], run_dir=tmp_path / "my run", padding=8, **settings)
        assert steps.clipping == [0.5] * 6
    assert finished.metrics == metrics(finished.run_dir) and finished.detector.encoder.encoding.warp.padding == 8
    assert len(repr(finished).splitlines()) == 3 and f"{finished.metrics['map']:.3f}" in repr(finished)
    assert f"COCO AP {finished.metrics['coco']['ap']:.3f}" in repr(finished)


def test_compose_and_run_work_as_documented(run_dir):
    finished = run(compose(TINY))
    assert finished.outcomes["test"].scores.map == metrics(finished.run_dir)["map"] == metrics(run_dir)["map"]


def test_any_lightning_logger_gets_the_figures(run_dir, tmp_path):
    train(tmp_path / "a", "logger=tensorboard")
    assert b"test/map" in b"".join(path.read_bytes() for path in tmp_path.glob("a/logs/*/events.*"))
    train(tmp_path / "b", "logger._target_=pytorch_lightning.loggers.CSVLogger", "+logger.save_dir=elsewhere")
    assert "test/map" in next(tmp_path.glob("elsewhere/lightning_logs/*/metrics.csv")).read_text()


def test_an_edited_loss_is_never_answered_from_the_cache(run_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    losses = []
    for factor in (1, 100):
        source = f"import torch\ndef loss(x, y): return {factor} * torch.nn.functional.cross_entropy(x, y)\n"
        write(tmp_path / "mine.py", source)
        sys.modules.pop("mine", None)
        train(tmp_path / f"run{factor}", "finetune.loss._target_=mine.loss", "finetune.steps=1")
        losses += logged(tmp_path / f"run{factor}", "train/loss")
    assert losses[1] == pytest.approx(100 * losses[0], rel=1e-4)


class CellBoxes(Proposer):
    """Learns which of the squares around the trunk's cells are near an object, and proposes the best."""

    def __init__(self):
        super().__init__()
        self.objectness = nn.Conv2d(64, 1, 9, padding=4)

    def candidates(self, maps):
        (rows, columns, _), (height, width, _) = maps["trunk"].shape, maps["image"].shape
        centres = (torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1) + 0.5) * width / columns
        scores = self.objectness(maps["trunk"].float().permute(2, 0, 1)).flatten()
        return Regions(torch.cat([centres - 16, centres + 16], dim=1).clamp(0, max(width, height)), scores=scores)

    def forward(self, image, maps):
        return self.candidates(maps).best_first()[:25]

    def loss(self, examples):
        losses = []
        for maps, objects, _ in examples:
            regions = self.candidates(maps)
            is_near = box_iou(regions.boxes, objects.boxes).amax(dim=1) > 0.5
            losses.append(nn.functional.binary_cross_entropy_with_logits(regions.scores, is_near.float()))
        return torch.stack(losses).mean()


def test_a_proposer_reads_maps_is_trained_and_gets_its_weights_back(learns, blocks, tmp_path):
    own = "proposals._target_=test_extending_runs.CellBoxes", "regions=shared", "image_size=128", "finetune.steps=0"
    untrained = train(tmp_path / "a", *own, "proposer_training.steps=0", base=learns)
    trained = train(tmp_path / "b", *own, "proposer_training.steps=60", base=learns)
    assert trained["proposal_recall"] > 0.9 > 0.7 > untrained["proposal_recall"]
    with pytest.raises(RcnnError, match="has weights for the proposer CellBoxes"):
        Detector.load("b")
    assert_saved_as_scored(tmp_path / "b", blocks, proposer=CellBoxes())


def test_seeds_are_compared_by_their_mean_and_spread(run_dir, tmp_path, capsys):
    assert rcnn("train", "--multirun", *TINY, "seed=0,1", "finetune.steps=3", "bbox.enabled=true,false") == 0
    capsys.readouterr()
    assert rcnn("compare", "runs") == 0
    rows = [line.split() for line in capsys.readouterr().out.partition("sd of test")[2].splitlines()]
    for enabled, seeds, _, _, mean, spread in (row for row in rows if len(row) == 6):
        runs = [
            folder
            for folder in tmp_path.glob("runs/*")
            if f"enabled: {enabled.lower()}" in (folder / "config.yaml").read_text()
        ]
        first, second = (metrics(folder)["map"] for folder in runs)
        assert (seeds, mean, spread) == ("2", f"{(first + second) / 2:.3f}", f"{abs(first - second) / 2**0.5:.3f}")
    assert sum(len(row) == 6 for row in rows) == 2
