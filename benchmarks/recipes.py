"""Train `experiment=fast`, `experiment=best` and Faster R-CNN (the peer) on each data set, and print one table.

    python benchmarks/recipes.py DATA
    python benchmarks/recipes.py DATA data.train_images=30 --label 30-images --set BCCD --contender fast

DATA holds VOCdevkit, BCCD and domains. Each row is a process of its own. A finished row is kept in the output folder
and is not run again; an interrupted one starts afresh, so that its time is that of a whole run. The peer trains for
as long as the whole run of `fast` with the same label took, on that run's images. Its minutes also count its testing.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from rcnn.config.overrides import as_overrides
from rcnn.files import safe_name, write_json
from rcnn.reports.tables import print_table

FOLDERS = {
    "VOC": "VOCdevkit",
    "aerial-cars": "domains/aerial-cars",
    "aquarium": "domains/aquarium",
    "pears": "domains/pears",
    "chess": "domains/chess",
    "BCCD": "BCCD",
}
VOC_SPLITS = ["data.train_split=train", "data.test_split=val"]
PLAIN = "plain"
"""This is the label of the rows that have no overrides."""

DataSet = StrEnum("DataSet", {name: name for name in FOLDERS})
Contender = StrEnum("Contender", ["fast", "best", "peer"])


@dataclass(frozen=True)
class Row:
    label: str
    data_set: str
    contender: str
    overrides: list[str]
    shared_cache: bool
    seconds: float
    peak_bytes: int
    map: float
    coco: dict[str, float | None]

    @staticmethod
    def read(path: Path) -> "Row":
        return Row(**json.loads(path.read_text()))

    @property
    def ap50(self) -> float:
        return self.map if self.data_set == "VOC" else self.coco["ap50"]


def measure(command: list[str], log: Path) -> tuple[float, int]:
    """Run the command, and return its wall time and the peak memory of its largest process."""
    start = time.perf_counter()
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise ChildProcessError(f"it failed; see {log}")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@dataclass(frozen=True)
class Benchmark:
    data: Path
    out: Path
    label: str
    overrides: list[str]
    shared_cache: Path | None

    def place(self, data_set: str, contender: str, suffix: str) -> Path:
        """Return the path of a row's figures (.json), output (.log) or folder (.run)."""
        return self.out / f"{safe_name(self.label)}_{data_set}_{contender}{suffix}"

    def recipe_command(self, data_set: str, recipe: str, cache: Path) -> list[str]:
        root, run = self.data / FOLDERS[data_set], self.place(data_set, recipe, ".run")
        paths = as_overrides({"data": {"root": str(root)}, "run_dir": str(run), "cache_dir": str(cache)})
        splits = VOC_SPLITS if data_set == "VOC" else []
        rcnn = str(Path(sys.executable).with_name("rcnn"))
        return [rcnn, "train", f"experiment={recipe}", *paths, *splits, *self.overrides]

    def peer_command(self, data_set: str) -> list[str]:
        fast = self.place(data_set, "fast", ".json")
        if not fast.exists() or Row.read(fast).shared_cache:
            raise ChildProcessError("the peer needs the time of `fast` with this label and an empty cache")
        script, root = Path(__file__).with_name("faster_rcnn.py"), self.data / FOLDERS[data_set]
        like, scores = self.place(data_set, "fast", ".run"), self.place(data_set, "peer", ".run") / "metrics.json"
        return list(map(str, [sys.executable, script, root, Row.read(fast).seconds, "--like", like, "--json", scores]))

    def run(self, data_set: str, contender: str) -> None:
        folder = self.place(data_set, contender, ".run")
        if folder.exists():  # or the run would resume, and seem quicker than it is
            shutil.rmtree(folder)
        with tempfile.TemporaryDirectory(prefix="cache-", dir=self.out) as empty_cache:
            if contender == "peer":
                command = self.peer_command(data_set)
            else:
                command = self.recipe_command(data_set, contender, self.shared_cache or Path(empty_cache))
            seconds, peak = measure(command, self.place(data_set, contender, ".log"))
        scores = json.loads((folder / "metrics.json").read_text())
        is_shared = self.shared_cache is not None and contender != "peer"
        row = Row(
            self.label, data_set, contender, self.overrides, is_shared, seconds, peak, scores["map"], scores["coco"]
        )
        write_json(self.place(data_set, contender, ".json"), asdict(row))


def stored_rows(out: Path) -> list[Row]:
    def order(row: Row) -> tuple:
        return row.label != PLAIN, row.label, list(DataSet).index(row.data_set), list(Contender).index(row.contender)

    return sorted(map(Row.read, out.glob("*_*_*.json")), key=order)


def points(fraction: float | None, sign: str = "") -> str | None:
    return None if fraction is None else f"{100 * fraction:{sign}.1f}"


def print_rows(rows: list[Row]) -> None:
    peer_ap = {(row.label, row.data_set): row.coco["ap"] for row in rows if row.contender == "peer"}
    lines, gaps = [], defaultdict(list)
    for row in rows:
        gap = None
        if row.contender != "peer" and (row.label, row.data_set) in peer_ap:
            gap = row.coco["ap"] - peer_ap[row.label, row.data_set]
            gaps[row.label, row.contender].append(gap)
        scores = map(points, [row.ap50, row.coco["ap"], row.coco["ap75"], row.coco["ap_small"]])
        minutes = f"{row.seconds / 60:.1f}" + (" (shared cache)" if row.shared_cache else "")
        memory = f"{row.peak_bytes / 1e9:.1f}"
        lines.append([row.label, row.data_set, row.contender, *scores, minutes, memory, points(gap, "+")])
    for (label, contender), own in gaps.items():
        lines.append([label, f"mean of {len(own)}", contender, *[""] * 6, points(statistics.mean(own), "+")])
    header = ["label", "set", "contender", "AP50", "AP", "AP75", "AP small", "minutes", "peak GB", "AP − peer's"]
    print_table(header, lines)
    print("VOC is train → val, and its AP50 is VOC07 mAP. All other scores are COCO's.")


def main(
    data: Annotated[Path, typer.Argument(exists=True, file_okay=False)],
    overrides: Annotated[list[str] | None, typer.Argument(help="These are added to `rcnn train`.")] = None,
    sets: Annotated[list[DataSet] | None, typer.Option("--set", help="Repeat it for several. Default: all.")] = None,
    contenders: Annotated[list[Contender] | None, typer.Option("--contender", help="Likewise.")] = None,
    out: Path = Path("runs/recipes"),
    label: Annotated[str, typer.Option(help="The name of the overrides in the table.")] = PLAIN,
    shared_cache: Annotated[Path | None, typer.Option(help="Use this cache, and not an empty one.")] = None,
    table_only: Annotated[bool, typer.Option("--table-only", help="Train nothing.")] = False,
) -> None:
    overrides = overrides or []
    if overrides and label == PLAIN:
        raise typer.BadParameter("overrides need a --label")
    if taken := [row for row in stored_rows(out) if row.label == label and row.overrides != overrides]:
        raise typer.BadParameter(f"the label {label!r} already stands for {taken[0].overrides} in {out}")
    out.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(data.resolve(), out.resolve(), label, overrides, shared_cache and shared_cache.resolve())
    missing = [
        (data_set.value, contender.value)
        for data_set in dict.fromkeys(sets or DataSet)
        for contender in Contender  # in this order, because the peer needs `fast`
        if contender in (contenders or list(Contender))
        and (data_set, contender) != ("VOC", "peer")
        and not benchmark.place(data_set, contender, ".json").exists()
    ]
    has_failed = False
    for data_set, contender in [] if table_only else missing:
        print(f"{time.strftime('%H:%M')} {contender} on {data_set}", flush=True)
        try:
            benchmark.run(data_set, contender)
        except ChildProcessError as error:
            print(f"  No row: {error}", file=sys.stderr)
            has_failed = True
    print_rows(stored_rows(out))
    if has_failed:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
