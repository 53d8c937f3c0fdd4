"""What the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from rcnn import Detector
from rcnn.data.formats import open_data
from rcnn.data.loading import load_dataset
from rcnn.data.records import Record
from rcnn.reports.tables import print_table


def records_of(data: Path, split: str) -> list[Record]:
    return load_dataset(open_data(data), [split]).splits[split]


def in_float32(run: Path) -> Detector:
    """Load a detector that uses neither int8 nor bfloat16."""
    detector = Detector.load(run)
    detector.encoder.use_float32()
    return detector


def timed(work: Callable, *arguments) -> tuple[float, object]:
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result


def side_by_side(contenders: Mapping[str, Callable], inputs: Sequence) -> dict[str, float]:
    """Mean seconds for an input. The contenders take turns, so that any noise falls on all alike."""
    seconds = [{name: timed(work, item)[0] for name, work in contenders.items()} for item in inputs]
    return {name: statistics.mean(row[name] for row in seconds) for name in contenders}


def print_ratio(seconds: Mapping[str, float]) -> None:
    """Each contender against the last."""
    *_, (baseline, its_time) = seconds.items()
    rows = ([name, own, f"{its_time / own:.2f}×", f"{own / its_time:.2f}"] for name, own in seconds.items())
    print_table(["", "seconds", f"quicker than {baseline}", "of its time"], rows)
