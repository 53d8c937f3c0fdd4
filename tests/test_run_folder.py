"""A run never loses a file: neither the user's data nor an earlier result."""

import shutil

import pytest
from helpers import QUICK, TINY, metrics, rcnn, train, write


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_dir_with_other_settings_or_other_files_is_left_alone(run_dir, tmp_path, capsys):
    before = metrics(run_dir)
    assert rcnn("train", *TINY, f"run_dir={run_dir}", "padding=8") == 1
    assert "padding=16.0 (now 8.0)" in capsys.readouterr().err
    for name in ("metrics.json", "config.yaml"):
        mine = write(tmp_path / name.replace(".", "-") / name, "mine: 1")
        assert rcnn("train", *TINY, f"run_dir={mine.parent}") == 1
        assert mine.read_text() == "mine: 1"
    assert train(run_dir, "workers=1") == before and not (run_dir / "earlier").exists()


def test_after_labels_change_the_earlier_results_are_moved_aside(shapes, tmp_path, capsys):
    shutil.copytree(shapes, "data")
    run, settings = tmp_path / "run", ("data.root=data", "finetune.steps=0")
    train(run, *settings, base=QUICK)
    first = contents(run)
    for path in tmp_path.glob("data/Annotations/train000[0-5].xml"):
        path.write_text(path.read_text().replace("star", "disc"))
    train(run, *settings, base=QUICK)
    (earlier,) = run.glob("earlier/*")
    assert str(earlier) in capsys.readouterr().out
    assert contents(earlier) == {k: v for k, v in first.items() if k.parts[0] != "logs" and k.name[0] != "."}
    assert (run / "detector.safetensors").read_bytes() != (earlier / "detector.safetensors").read_bytes()
    assert rcnn("compare", earlier, run) == 0


@pytest.mark.parametrize("place", ["data", ".", "data/JPEGImages", "data/Annotations", "other"])
def test_a_folder_of_data_is_refused_as_run_dir(shapes, tmp_path, place, capsys):
    for name in ("data", "other"):
        shutil.copytree(shapes, name)
    before = contents(tmp_path)
    assert rcnn("train", *QUICK, "data.root=data", f"run_dir={place}") == 1
    assert "holds images or labels" in capsys.readouterr().err and contents(tmp_path) == before
