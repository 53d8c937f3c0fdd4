"""Time and peak memory of every command and of the Python API, cold and warm, on small and large inputs.

DATA holds VOCdevkit, BCCD and tiny-coco. Each case is a process of its own. It is cold with an empty cache (though
with weights downloaded and the search compiled), and warm when it is run again; for the API, warm is a second call.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import typer
from PIL import Image

from rcnn.reports.tables import print_table

STEPS = "finetune.steps=100 proposer_training.steps=100 refiner_training.steps=100"
FAST = f"train experiment=fast views.count=100 {STEPS} run_dir={{run}}"
BCCD = "data=voc data.root=data/BCCD"
# The name, the command, and whether it has a cache to warm. A run is named by its row: the first is in 0-cold.
COMMANDS = [
    ("train.py, 3 classes, 29 + 7 images", f"{FAST} {BCCD} data.train_images=29 data.test_images=7", True),
    ("train.py, 3 classes, 292 + 72 images", f"{FAST} {BCCD}", True),
    ("train.py, 80 classes, 50 + 50 images", f"{FAST} data=coco data.root=data/tiny-coco", True),
    ("train.py, crops, 20 steps", "train finetune.steps=20 proposals.limit=50 data.test_images=9 run_dir={run}", True),
    ("detect, 1 image of 0.05 MP", "detect 1-cold small/0.jpg", False),
    ("detect, 500 images of 0.05 MP", "detect 1-cold small --json found.json", False),
    ("detect, 1 image of 12 MP", "detect 1-cold large/0.jpg", False),
    ("detect and draw, 20 images of 12 MP", "detect 1-cold large --draw drawn", False),
    ("detect, 80 classes, 1 image", "detect 2-cold small/0.jpg", False),
    ("evaluate a detector, 80 classes, 50 images", "evaluate 2-cold --data data/tiny-coco --metric coco", False),
    ("evaluate results, 72 images", "evaluate 1-cold/results --data data/BCCD", False),
    ("audit, 100 images", "audit data/tiny-coco", True),
    ("audit, 3,756 images", "audit data/VOCdevkit --split train --split val", True),
    ("units, 20 images of 12 MP", "units 2-cold --data large", False),
    ("quantise", "quantise 3-cold small --out int8.safetensors", False),
    ("export in int8", "export 1-cold --onnx graph.onnx --int8", False),
    ("detect with the graph, 1 image of 0.05 MP", "detect graph.onnx small/0.jpg", False),
    ("detect with the graph, 500 images of 0.05 MP", "detect graph.onnx small --counts counts.csv", False),
    ("detect and draw, 100 frames of 0.9 MP", "detect graph.onnx clip.mp4 --draw drawn-clip", False),
    ("review, 29 + 7 images", "review 0-cold --out review", False),
    ("pretrain, 10 steps of 256", "pretrain root=classes pretrain.steps=10 run_dir={run}", False),
    ("compare, 2 runs", "compare 0-cold 1-cold --plot plot.png", False),
    ("fetch", f"fetch experiment=fast {BCCD}", False),
    ("cache", "cache --cache-dir cache-1", False),
    ("--help", "--help", False),
]
CALLS = [
    (f"{name}, {pixels}", setup, f"{folder}/0.jpg")
    for name, setup in [
        ("Detector, 3 classes", "rcnn.Detector.load('1-cold')"),
        ("Detector, 80 classes", "rcnn.Detector.load('2-cold')"),
        ("selective_search", "rcnn.selective_search"),
    ]
    for folder, pixels in [("small", "0.05 MP"), ("large", "12 MP")]
]
TIME_CALLS = """
import sys, time, timeit
start = time.perf_counter()
import rcnn
call = {}
call(sys.argv[1])
print(time.perf_counter() - start, timeit.timeit(lambda: call(sys.argv[1]), number=5) / 5)
"""


def write_inputs(data: Path) -> None:
    Path("data").symlink_to(data)
    for number, path in enumerate(sorted(data.glob("VOCdevkit/*/JPEGImages/*"))[-500:]):
        sizes = {"small": (258, 194), f"classes/train/{number % 2}": (128, 96)}
        for folder, size in (sizes | {"large": (4000, 3000)} if number < 20 else sizes).items():
            Path(folder).mkdir(parents=True, exist_ok=True)
            Image.open(path).resize(size, Image.Resampling.BILINEAR).save(f"{folder}/{number}.jpg", quality=90)
    with av.open("clip.mp4", "w") as clip:
        stream = clip.add_stream("h264", rate=25, width=1280, height=720)
        for number in range(100):
            clip.mux(stream.encode(av.VideoFrame.from_image(Image.open(f"small/{number // 10}.jpg"))))
        clip.mux(stream.encode())


def python(arguments: list[str], cache: str) -> tuple[float, float, str]:
    """Seconds, peak gigabytes and output."""
    environment, start = os.environ | {"RCNN_CACHE_DIR": str(Path(cache).resolve())}, time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, _, output = time.perf_counter() - start, log.seek(0), log.read()
    if status:
        sys.exit(f"{shlex.join(arguments)} failed:\n{output}")
    return seconds, usage.ru_maxrss / 1e6, output


def main(data: Path) -> None:
    data, train_py, rows = data.resolve(), str(Path(__file__).resolve().parents[1] / "train.py"), []
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_inputs(data)
        for number, (name, command, has_cache) in enumerate(COMMANDS):
            runs = []
            for state in ("cold", "warm")[: 1 + has_cache]:
                first, *rest = command.format(run=f"{number}-{state}").split()
                entry = [train_py] if first == "train" else ["-m", "rcnn", first]
                runs.append(python([*entry, *rest], f"cache-{number}"))
            rows.append([name, runs[0][0], runs[1][0] if has_cache else None, runs[0][1]])
            print(*rows[-1], file=sys.stderr)
        for name, setup, image in CALLS:
            _, peak, output = python(["-c", TIME_CALLS.format(setup), image], "cache")
            rows.append([name, *map(float, output.split()[-2:]), peak])
    print_table(["", "cold seconds", "warm seconds", "peak GB"], rows)


if __name__ == "__main__":
    typer.run(main)
