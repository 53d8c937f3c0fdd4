"""Add 20 images to a run with `init=`, and compare that with a cold run on the same images.

    python benchmarks/second_round.py DATA --out runs/second-round

The cold run, in OUT/run, and the first round each have an empty cache. Times are the CPU's, in this process.
A run that is already in the output folder is not trained again, and has no time.
"""

import json
import time
from pathlib import Path

import typer

import rcnn
from rcnn.reports.tables import print_table


def main(data: Path, out: Path = Path("runs/second-round"), added: int = 20) -> None:
    rows = []

    def train(name: str, cache: str, *overrides: str) -> None:
        seconds, start = None, time.process_time()
        if not (out / name / "metrics.json").exists():
            rcnn.train("experiment=fast", *overrides, data={"root": data}, run_dir=out / name, cache_dir=out / cache)
            seconds = round(time.process_time() - start)
        coco = json.loads((out / name / "metrics.json").read_text())["coco"]
        rows.append([name, seconds, coco["ap"], coco["ap50"]])

    train("run", "cache")
    splits = json.loads((out / "run/splits.json").read_text())
    train("first", "rounds-cache", f"data.train_images={len(splits['train']) + len(splits['val']) - added}")
    train("second", "rounds-cache", f"init={out / 'first'}")
    print_table(["run", "seconds", "AP", "AP50"], rows)


if __name__ == "__main__":
    typer.run(main)
