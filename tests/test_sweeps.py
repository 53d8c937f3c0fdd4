import csv
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from threading import Thread

import numpy as np
import pytest
import wandb
import yaml
from helpers import RCNN, REPO, SPY, TINY, metrics, rcnn, sweep_points, write
from wandb.proto.wandb_internal_pb2 import Record
from wandb_server import ENTITY, SWEEP, WandbServer

from rcnn.cli.launch import compose
from rcnn.cli.sweep import write_sweep
from rcnn.errors import RcnnError
from rcnn.reports.comparison import Comparison, StoredRun
from rcnn.reports.tracking import Wandb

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


@pytest.fixture
def server(monkeypatch):
    with WandbServer() as server:
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        wandb.teardown()  # W&B reads the environment only once
        yield server
        wandb.teardown()
        server.shutdown()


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


def test_two_points_of_a_sweep_log_the_promised_keys_offline_and_compare(server, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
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
    assert "wandb sync" in result.stdout and not server.runs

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


def test_among_other_thresholds_only_the_papers_own_get_its_figures(run_dir):
    run = StoredRun.read(run_dir)
    other = replace(run, settings=run.settings | {"svm.negative_iou": 0.5})
    table = Comparison([run, other], with_paper=True)
    assert [row[table.header.index("paper")] for row in table.rows] == [0.585, None]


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


def test_a_real_agent_reports_each_point_and_goes_on_after_one_that_fails(server, run_dir, cache_dir, tmp_path):
    """The first point fails before it has a logger. The second has the settings of `run_dir`, so all is cached."""
    overrides = f"cache_dir={os.path.relpath(cache_dir)}", "logger.project=shapes", "data.test_split=missing,test"
    assert rcnn("sweep", "none", *TINY, *overrides, "--out", "sweep.yaml") == 0

    (tmp_path / "elsewhere/rcnn").mkdir(parents=True)  # as beside a clone
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for arguments in (["sweep", tmp_path / "sweep.yaml"], ["agent", f"{ENTITY}/shapes/{SWEEP}"]):
        command = [sys.executable, "-m", "wandb", *arguments]
        subprocess.run(command, cwd="elsewhere", env=environment, check=True, timeout=600)

    failed, finished = server.runs["point0"], server.runs["point1"]
    assert server.sweep_project == failed.project == finished.project == "shapes"
    assert failed.sweep == finished.sweep == SWEEP
    assert (failed.exit_code, finished.exit_code) == (1, 0)
    assert failed.config["data.test_split"] == "missing" and "no split 'missing'" in failed.summary["error"]
    assert finished.config["data.test_split"] == finished.config["rcnn"]["data"]["test_split"] == "test"
    (folder,) = tmp_path.glob("elsewhere/runs/*")
    assert finished.history["val/map"] == finished.summary["val/map"] == metrics(folder)["val"]["map"]
    assert metrics(folder)["val"] == metrics(run_dir)["val"]
    assert "train/loss" not in finished.history


def test_a_run_that_fails_after_it_has_started_is_marked_with_its_cause(server, tmp_path):
    with pytest.raises(RcnnError), Wandb("shapes").open(tmp_path, {}):
        raise RcnnError("the loss has diverged")
    (run,) = server.runs.values()
    assert (run.project, run.exit_code, run.summary["error"]) == ("shapes", 1, "the loss has diverged")


def test_a_folder_resumes_its_wandb_run_and_gets_a_new_one_if_that_was_deleted(server, tmp_path, monkeypatch):
    def log_once(step):
        with Wandb("shapes").open(tmp_path, {}) as logger:
            logger.log_metrics({"val/map": step})

    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "10")  # W&B asks for a deleted run again until this time is up
    log_once(1)
    log_once(2)
    server.deleted = set(server.runs)
    log_once(3)
    log_once(4)
    assert [run.history["val/map"] for run in server.runs.values()] == [2, 4]


def test_a_refusal_by_the_server_is_passed_on_and_not_blamed_on_the_network(server, tmp_path):
    server.accepts_key = False
    with pytest.raises(RcnnError, match="not logged in") as refusal, Wandb().open(tmp_path, {}):
        pass
    assert "network" not in str(refusal.value)


@pytest.mark.parametrize("by", ["variable", "command"])
def test_a_run_with_wandb_disabled_logs_nothing_anywhere(server, run_dir, tmp_path, monkeypatch, capsys, by):
    if by == "variable":
        monkeypatch.setenv("WANDB_MODE", "disabled")
    else:
        write(tmp_path / "wandb/settings", "[default]\nmode = disabled\n")  # as `wandb disabled` leaves it
    assert rcnn("train", *TINY, "logger=wandb", "logger.pictures=1", "run_dir=run") == 0
    assert "wandb sync" not in capsys.readouterr().out
    assert not server.runs and not list(tmp_path.rglob("*.wandb"))


@pytest.mark.parametrize("path", sorted(REPO.glob("conf/sweep/*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_sweep_is_what_the_command_writes_and_names_the_loggers_project(path, tmp_path, monkeypatch):
    first = sweep_points(path)[0]
    monkeypatch.setattr("rcnn.cli.sweep.Grid.points", lambda grid: [first])  # another test composes them all
    write_sweep(path.stem, [], tmp_path / "sweep.yaml")
    shipped = yaml.safe_load(path.read_text("ascii"))
    assert shipped == yaml.safe_load((tmp_path / "sweep.yaml").read_text())
    assert shipped["project"] == yaml.safe_load((REPO / "conf/logger/wandb.yaml").read_text())["project"]


def test_a_written_sweep_fixes_and_adds_axes_and_means_the_same_in_any_folder(tmp_path, monkeypatch):
    root = tmp_path / "données, 2 (new)"
    root.mkdir()
    write(tmp_path / "weights/a b.pt", "")
    overrides = f"data.root={root.name}", "cache_dir=007", "backbone.weights='weights/a b.pt',random"
    write_sweep("warp", [*overrides, "warp=isotropic", "padding=4", "logger.entity=lab"], tmp_path / "sweep.yaml")

    monkeypatch.chdir(root)
    configs = list(map(compose, sweep_points(tmp_path / "sweep.yaml")))
    assert [config.backbone.weights for config in configs] == [str(tmp_path / "weights/a b.pt"), "random"]
    shared = {(config.data.root, config.cache_dir, config.warp, config.padding) for config in configs}
    assert shared == {(str(root), str(tmp_path / "007"), "isotropic", 4)}
    assert yaml.safe_load((tmp_path / "sweep.yaml").read_text())["entity"] == "lab"


def test_a_setting_that_only_some_points_read_may_be_swept(tmp_path):
    write_sweep("none", ["classifier=svm,softmax", "svm.c=0.01"], tmp_path / "sweep.yaml")
    assert len(sweep_points(tmp_path / "sweep.yaml")) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("threshold", "choose from fast, layers, thresholds, warp, or none"),
        ("none", "nothing varies"),
        ("none experiment=fast svm.negative_iou=0.2,0.3", "nothing would read svm.negative_iou"),
        ("none padding=8,500", "at the point padding=500"),
        ("warp paddding=8", "there is no setting paddding"),
        ("warp my-data", "cannot read the override my-data"),
        ("warp data.root=nowhere", "there is no data at"),
        ("warp run_dir=run", "each point needs a folder of its own"),
        ("warp logger=csv", "needs logger=wandb"),
        ("warp seed=range(0,1000000000)", "more than 1000 points"),
    ],
)
def test_a_sweep_that_could_not_work_is_refused(arguments, message, tmp_path):
    name, *overrides = arguments.split()
    with pytest.raises(RcnnError, match=message):
        write_sweep(name, overrides, tmp_path / "sweep.yaml")
    assert not (tmp_path / "sweep.yaml").exists()


def test_a_sweep_file_that_the_user_has_edited_is_not_replaced(tmp_path):
    with pytest.raises(RcnnError, match="exists"):
        write_sweep("warp", [], write(tmp_path / "sweep.yaml", "method: bayes"))
