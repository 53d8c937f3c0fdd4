"""An exported detector against torch, the textbook pipeline and other detectors' graphs.

    ONEDNN_MAX_CPU_ISA=AVX512_CORE_VNNI python benchmarks/exported.py speed DATA RUN GRAPH --peer yolo11n.onnx
    python benchmarks/exported.py accuracy DATA RUN GRAPH --size 224

That variable keeps torch from using bfloat16. Ours are timed from the file to the boxes. A peer is timed on its network
alone, at the size of its graph, which `peer_graphs.py` writes.
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import onnxruntime
import torch
import typer
from common import in_float32, records_of, side_by_side
from PIL import Image
from textbook import Textbook

from rcnn import Detector
from rcnn.evaluation.scores import score
from rcnn.evaluation.voc import Results
from rcnn.inference.checking import Tolerance, count_found
from rcnn.inference.onnx_detector import OnnxDetector
from rcnn.regions import as_arrays
from rcnn.reports.tables import print_table

app = typer.Typer()
Sizes = Annotated[list[int] | None, typer.Option("--size", help="Also run the graph with this longer side.")]
NEAR = Tolerance(iou=0.8, score=0.1)


def at_size(graph: Path, size: int) -> OnnxDetector:
    detector = OnnxDetector(graph)
    detector.tiling = replace(detector.tiling, tiles="off", image_size=size)
    return detector


def session_of(graph: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next contender
    return onnxruntime.InferenceSession(graph, options)


def as_users_run_it(graph: Path):
    session = session_of(graph)
    return lambda path: session.run(None, {"image": np.asarray(Image.open(path).convert("RGB"))})


def network_alone(graph: Path):
    session = session_of(graph)
    (declared,) = session.get_inputs()
    pixels = np.random.default_rng(0).random(declared.shape, np.float32)
    return lambda path: session.run(None, {declared.name: pixels})


@app.command()
def speed(
    data: Path,
    run: Path,
    graph: Path,
    peers: Annotated[list[Path] | None, typer.Option("--peer")] = None,
    sizes: Sizes = None,
    split: str = "minival",
    images: int = 12,
) -> None:
    warm_up, *paths = (record.file for record in records_of(data, split)[: images + 1])
    columns = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        cv2.setNumThreads(threads)
        in_int8 = Detector.load(run)
        contenders = {
            "the graph": as_users_run_it(graph),
            **{f"the graph at {size} px": at_size(graph, size) for size in sizes or []},
            "torch with the int8 trunk": in_int8 if in_int8.encoder.is_int8 else in_int8.quantise(),
            "torch in float32": in_float32(run),
            **{peer.stem: network_alone(peer) for peer in peers or []},
        }
        side_by_side(contenders, [warm_up] * 2)
        seconds = side_by_side(contenders | {"textbook": Textbook()}, paths)
        columns += [seconds, {name: f"{own / seconds['the graph']:.2f}×" for name, own in seconds.items()}]
    header = ["", "seconds on 1 thread", "the graph is", "seconds on 2 threads", "the graph is"]
    print_table(header, ([name, *(column[name] for column in columns)] for name in columns[0]))
    print(f"The graph has {graph.stat().st_size / 1e6:.1f} MB.")


@app.command()
def accuracy(data: Path, run: Path, graph: Path, sizes: Sizes = None, split: str = "test") -> None:
    """The last column is the share of torch's detections above their thresholds that the other gives too."""
    records, exact = records_of(data, split), in_float32(run)
    detectors = {"torch in float32": exact, "the graph": OnnxDetector(graph)}
    detectors |= {f"the graph at {size} px": at_size(graph, size) for size in sizes or []}
    rows, found = [], {name: [own(record.file, 0) for record in records] for name, own in detectors.items()}
    for name, results in found.items():
        scores = score(Results.of(list(map(as_arrays, results))), records, exact.classes, "voc07")
        counts = np.zeros(2)
        for expected, own in zip(found["torch in float32"], results, strict=True):
            is_kept = expected["scores"] >= exact.min_scores[expected["labels"]]
            counts += count_found({key: value[is_kept] for key, value in expected.items()}, own, NEAR, None)
        rows.append([name, scores.map, scores.coco["ap50"], scores.coco["ap"], counts[0] / counts[1]])
    print_table(["", "mAP", "AP50", "AP", f"same to IoU {NEAR.iou} and score {NEAR.score}"], rows)


if __name__ == "__main__":
    app()
