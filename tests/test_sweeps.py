import csv
import json
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from helpers import RCNN, REPO, SPY, TINY, metrics, rcnn, sweep_points
from wandb.proto.wandb_internal_pb2 import Record

from rcnn.reports.comparison import StoredRun

STAGES = ("proposals", "finetune", "features", "svm", "regression", "evaluation")
PROMISED = {
    *(f"time/{stage}" for stage in STAGES),
    *(f"{split}/{name}" for split in ("val", "test") for name in ("map", "map_without_regression", "ap/star")),
    *(
        "train/loss",
        "val/loss",
        "mining/negatives",
        "mining/objective",
        "test/pr_curves_table",
        "test/pictures",
    ),
}


def offline_records(path):
    """W&B's file is a 7-byte header, then LevelDB log records in blocks of 32 KB."""
    content, position, message = path.read_bytes(), 7, b""
    while position < len(content):
        if -position % 32768 < 7:
            position += -position % 32768
        length, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
        message += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(message)
            message = b""


def test_two_points_of_a_sweep_log_the_promised_keys_offline_and_compare(tmp_path):
    points = sweep_points(REPO / "conf/sweep/warp.yaml")[:2]
    assert points == [["logger=wandb", "warp=anisotropic", f"padding={padding}"] for padding in (0, 8)]
    command = [
        *RCNN,
        "train",
        "--multirun",
        *TINY,
        *points[0][:2],
        "padding=0,8",
        "logger.pictures=1",
        "finetune.steps=3",
    ]
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stderr
    assert "wandb sync" in result.stdout

    paddings = []
    for path in tmp_path.glob("runs/*/wandb/offline-run-*/*.wandb"):
        records = list(offline_records(path))
        logged = {item.key or item.nested_key[0]: item.value_json for record in records for item in record.history.item}
        assert set(logged) >= PROMISED
        assert float(logged["val/map"]) == metrics(path.parents[2])["val"]["map"]
        config = {item.key: item.value_json for record in records for item in record.run.config.update}
        paddings.append(json.loads(config["rcnn"])["padding"])
    assert sorted(paddings) == [0, 8]

    assert rcnn("compare", "runs", "--csv", "table.csv", "--plot", "plot.png") == 0
    with (tmp_path / "table.csv").open(encoding="utf-8-sig") as stream:
        rows = list(csv.DictReader(stream))
    assert list(rows[0])[:3] == ["run", "padding", "val mAP"]
    assert [float(row["test mAP"]) for row in rows] == [metrics(tmp_path / "runs" / row["run"])["map"] for row in rows]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_study_is_one_command_that_ends_in_a_table_with_the_papers_figures(run_dir, tmp_path, capsys):
    assert rcnn("train", "study=classifier", *TINY) == 0
    assert re.search(r"softmax .* 0\.509", capsys.readouterr().out)
    assert len(list(tmp_path.glob("runs/study-classifier/*/metrics.json"))) == 2


def test_two_agents_on_one_cache_compute_everything_once(run_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    commands = [[*SPY, "train", *TINY, "cache_dir=cache", f"run_dir={n}", f"svm.negative_iou=0.{n}"] for n in (2, 3)]
    agents = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    output = "".join(agent.communicate()[0] for agent in agents)
    assert [agent.returncode for agent in agents] == [0, 0]
    assert output.count("Stage: finetune") == 1
    written = [line for line in (tmp_path / "spy-0.jsonl").read_text().splitlines() if line.startswith('["features"')]
    assert len(written) == len(set(written)) == 30
    assert abs(metrics(tmp_path / "3")["map"] - metrics(run_dir)["map"]) < 0.01


def test_the_gap_between_runs_is_paired_only_on_the_same_test_images(run_dir):
    run = StoredRun.read(run_dir)
    noise = np.resize([0.01, -0.01], len(run.resampled_map))
    other = replace(run, resampled_map=list(run.resampled_map + noise + 0.1))
    assert other.margin_of_gap(run) == pytest.approx(0.0196)
    assert replace(other, test_ids=["another"]).margin_of_gap(run) is None
