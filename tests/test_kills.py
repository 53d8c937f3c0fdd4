"""RCNN_TEST_KILLS=20 runs the long version."""

import json
import logging
import os
import random
import signal
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import spy
from helpers import TINY, on_shapes_with_masks, train

STAGES = ["finetune", "features", "svm", "proposals", "evaluation", "sources", "regression"]
SETTINGS = [*TINY, "backbone.dropout=0.3"]  # so that the random state must be restored too
HERE = ["cache_dir=cache", "run_dir=run"]


def mark_stages():
    def mark(logger, record):
        if record.msg.startswith("Stage: "):
            Path(f"in-{record.args[0]}").touch()

    spy.before(logging.Logger, "handle", mark)


def kill(settings, function, call):
    """Start a run, and kill it at the start of a function's nth call."""
    codes, errors = spy.run(["train", *settings, *HERE], preparations=[partial(spy.die_in, function, call)])
    assert codes == [-signal.SIGKILL], errors


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    result = train(folder / "run", f"cache_dir={folder}/cache", base=SETTINGS)
    seconds = json.loads((folder / "run/analysis.json").read_text())["seconds"]
    return result, seconds


@pytest.mark.parametrize("trial", range(int(os.environ.get("RCNN_TEST_KILLS", "4"))))
def test_a_killed_run_resumes_to_the_same_metrics(undisturbed, tmp_path, trial):
    (expected, seconds), stage = undisturbed, STAGES[trial % len(STAGES)]
    with spy.started(["train", *SETTINGS, *HERE], preparations=[mark_stages]) as (job,):
        while job.is_alive() and not Path(f"in-{stage}").exists():
            time.sleep(0.005)
        time.sleep(random.Random(trial).uniform(0, 0.8) * seconds[stage])
        os.kill(job.pid, signal.SIGKILL if trial % 2 else signal.SIGTERM)
        assert spy.finish([job])[0] in ([-signal.SIGKILL], [-signal.SIGTERM], [128 + signal.SIGTERM])
    assert train(tmp_path / "run", "cache_dir=cache", base=SETTINGS) == expected


def test_fine_tuning_goes_on_from_its_checkpoint(undisturbed, tmp_path):
    kill(SETTINGS, "rcnn.finetune.module.RegionClassifier.measure", 5)
    assert train(tmp_path / "run", "cache_dir=cache", base=SETTINGS) == undisturbed[0]
    log = np.genfromtxt(max(tmp_path.glob("run/logs/*/metrics.csv")), delimiter=",", names=True)
    assert log["step"][~np.isnan(log["trainloss"])].min() >= 3


def test_a_run_with_learned_parts_that_is_killed_in_each_step_gives_the_undisturbed_detector(learned_parts, tmp_path):
    networks = "proposer_training", "finetune", "refiner_training", "mask_training"
    short = [f"{name}.{setting}" for name in networks for setting in ("steps=8", "checkpoint_every=3", "warmup=2")]
    settings = [*on_shapes_with_masks(learned_parts), *short, "views.count=16", "tiles=200", "report.pictures=0"]
    for function, call in [
        ("rcnn.cache.entries.Cache.write", 8),  # caching the maps
        ("rcnn.proposals.learned.LearnedProposer.loss", 5),
        ("rcnn.proposals.learned.LearnedProposer.forward", 5),
        ("rcnn.finetune.module.RegionClassifier.measure", 5),
        ("rcnn.model.refinement.RefineEdges.loss", 5),
        ("rcnn.model.refinement.RefineEdges.forward", 3),  # evaluation
        ("rcnn.model.mask_head.MaskHead.loss", 5),
        ("rcnn.model.mask_head.MaskHead.forward", 3),
        ("rcnn.reports.run_report.RunReport.write", 1),
    ]:
        kill(settings, function, call)
        assert not (tmp_path / "run/metrics.json").exists()
    resumed, whole = tmp_path / "run", tmp_path / "whole"
    assert train(resumed, "cache_dir=cache", base=settings) == train(whole, "cache_dir=other", base=settings)
    for name in ("detector.safetensors", "results/coco.json"):
        assert (resumed / name).read_bytes() == (whole / name).read_bytes()
