"""Every output of every command: we replace only what we wrote."""

import shutil
from pathlib import Path

import pytest
from helpers import rcnn, write

from rcnn import RcnnError
from rcnn.outputs import Outputs

COMMANDS = {
    "o.json": "detect RUN a.jpg --json o.json",
    "o.csv": "detect RUN a.jpg --csv o.csv",
    "coco.json": "detect RUN a.jpg --coco coco.json",
    "drawn/a.jpg": "detect RUN a.jpg --draw drawn",
    "s.json": "evaluate RESULTS --data DATA --json s.json",
    "out/coco.json": "evaluate RESULTS --data DATA --results out",
    "out/comp4_det_test_star.txt": "evaluate RESULTS --data DATA --results out",
    "table.csv": "compare RUN --csv table.csv",
    "plot.svg": "compare RUN --plot plot.svg",
    "units.jpg": "units RUN --data photos --count 1 --top 1",
}


@pytest.mark.parametrize("output", COMMANDS)
def test_a_command_replaces_its_own_result_until_the_user_edits_it(run_dir, shapes, output, capsys):
    photo = (shapes / "JPEGImages/test0000.jpg").read_bytes()
    write(Path("a.jpg"), photo), write(Path("photos/a.jpg"), photo)
    places = {"RUN": run_dir, "RESULTS": run_dir / "results", "DATA": shapes}
    command = [places.get(word, word) for word in COMMANDS[output].split()]
    assert rcnn(*command) == 0 and rcnn(*command) == 0
    write(Path(output), Path(output).read_bytes() + b" ")
    before = {path: (path.read_bytes(), path.stat().st_ino) for path in Path().rglob("*.*")}
    assert rcnn(*command) == 1
    assert Path(output).name in capsys.readouterr().err
    assert {path: (path.read_bytes(), path.stat().st_ino) for path in Path().rglob("*.*")} == before


def test_a_copy_of_a_result_and_another_commands_result_are_kept(run_dir):
    assert rcnn("compare", run_dir, "--csv", "table.csv") == 0
    assert [path.name for path in Path().iterdir()] == ["table.csv"]
    shutil.copy("table.csv", "kept.csv")
    assert rcnn("compare", run_dir, "--csv", "kept.csv") == 1
    with pytest.raises(RcnnError, match=r"table\.csv exists"):
        Outputs("detect").check([Path("table.csv")])


def test_an_earlier_result_that_is_now_the_input_is_kept(run_dir, shapes, capsys):
    assert rcnn("evaluate", run_dir / "results", "--data", shapes, "--results", "out") == 0
    for source in ("out", "out/coco.json"):
        assert rcnn("evaluate", source, "--data", shapes, "--results", "out") == 1
        assert "is one of the inputs" in capsys.readouterr().err


def test_quantise_keeps_a_file_that_it_did_not_write(run_dir, shapes):
    mine = write(Path("mine.safetensors"), "mine")
    assert rcnn("quantise", run_dir, shapes, "--out", mine) == 1
    assert mine.read_text() == "mine"


@pytest.mark.parametrize(
    ("files", "cause"), [(["a", "./a"], "two outputs"), (["."], "is a folder"), (["file/a"], "cannot be written")]
)
def test_places_that_cannot_work_are_refused(files, cause):
    write(Path("file"), "text")
    with pytest.raises(RcnnError, match=cause):
        Outputs("detect").check(list(map(Path, files)))


def test_without_a_ledger_a_result_is_written_but_not_replaced(run_dir, monkeypatch):
    monkeypatch.setenv("RCNN_CACHE_DIR", str(write(Path("not-a-folder"), "")))
    assert [rcnn("compare", run_dir, "--csv", "table.csv") for _ in range(2)] == [0, 1]
