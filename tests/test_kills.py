"""RCNN_TEST_KILLS=20 runs the long version."""

import json
import os
import random
import signal
import subprocess
import time

import numpy as np
import pytest
from helpers import RCNN, TINY, train

STAGES = ["finetune", "features", "svm", "proposals", "evaluation", "sources", "regression"]
SETTINGS = [*TINY, "backbone.dropout=0.3"]  # so that the random state must be restored too


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    result = train(folder / "run", f"cache_dir={folder}/cache", base=SETTINGS)
    seconds = json.loads((folder / "run/analysis.json").read_text())["seconds"]
    return result, seconds


@pytest.mark.parametrize("trial", range(int(os.environ.get("RCNN_TEST_KILLS", "4"))))
def test_a_killed_run_resumes_to_the_same_metrics(undisturbed, tmp_path, trial):
    (expected, seconds), stage = undisturbed, STAGES[trial % len(STAGES)]
    command = [*RCNN, "train", *SETTINGS, "cache_dir=cache", "run_dir=run"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        next(line for line in job.stdout if f"Stage: {stage}" in line)
        time.sleep(random.Random(trial).uniform(0, 0.8) * seconds[stage])
        job.send_signal(signal.SIGKILL if trial % 2 else signal.SIGTERM)
        job.communicate()
    assert job.returncode != 0
    assert train(tmp_path / "run", "cache_dir=cache", base=SETTINGS) == expected


def test_fine_tuning_goes_on_from_its_checkpoint(undisturbed, tmp_path):
    with subprocess.Popen([*RCNN, "train", *SETTINGS, "cache_dir=cache", "run_dir=run"]) as job:
        while job.poll() is None and not list(tmp_path.glob("run/checkpoints/*.ckpt")):
            time.sleep(0.01)
        job.kill()
    assert train(tmp_path / "run", "cache_dir=cache", base=SETTINGS) == undisturbed[0]
    log = np.genfromtxt(max(tmp_path.glob("run/logs/*/metrics.csv")), delimiter=",", names=True)
    assert log["step"][~np.isnan(log["trainloss"])].min() >= 3
