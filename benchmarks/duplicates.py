"""Near copies: which are found, how long that takes, and whether they still flatter a score."""

import json
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import typer
from common import records_of
from PIL import Image, ImageEnhance, ImageOps

from rcnn.cli.app import main as rcnn
from rcnn.data.demo import HEIGHT, WIDTH, draw_scene
from rcnn.data.duplicates import connected, find_links
from rcnn.data.groups import find_groups
from rcnn.data.loading import load_dataset
from rcnn.data.reader import WHOLE_SET, Annotation, ImageFolderReader
from rcnn.data.voc import voc_xml
from rcnn.reports.tables import print_table

app = typer.Typer(help=__doc__)


def cropped(image: Image.Image, share: float) -> Image.Image:
    """`share` of each side is cut off, three quarters of it at one end."""
    corners = np.array([0.75 * share, 0.25 * share, 1 - 0.25 * share, 1 - 0.75 * share])
    return image.crop(tuple(corners * (image.size * 2)))


ALTERATIONS = {
    "rescaled": lambda image: ImageOps.scale(image, 0.4),
    "mirrored": ImageOps.mirror,
    "turned by 90°": lambda image: image.rotate(90, expand=True),
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.6),
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "cropped by 10%": lambda image: cropped(image, 0.1),
    "cropped by 20%": lambda image: cropped(image, 0.2),
    "rotated by 5°": lambda image: image.rotate(5, Image.Resampling.BILINEAR),
    "rotated by 10°": lambda image: image.rotate(10, Image.Resampling.BILINEAR),
}
QUICK = [
    *("backbone.crop_size=32", "backbone.stages=[2]", "proposals.size=128"),
    *("proposals.limit=60", "finetune.steps=0", "svm.c=0.03", "report.pictures=0"),
]


def unrelated_name(rng: np.random.Generator) -> str:
    return rng.bytes(8).hex() + "x"


@app.command()
def photos(data: Path, copies: int = 40) -> None:
    """List the pairs that are linked in DATA, and count how many planted copies of each kind are found."""
    rng, records = np.random.default_rng(0), records_of(data, WHOLE_SET)
    start, links = time.process_time(), find_links(records)
    print(f"{len(records)} images took {time.process_time() - start:.1f} s of CPU.")
    print_table(["image", "image", "evidence", "similarity"], ([a.id, b.id, *rest] for a, b, *rest in links))

    planted = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for n, index in enumerate(rng.choice(len(records), copies * len(ALTERATIONS), replace=False)):
            kind, path = list(ALTERATIONS)[n // copies], Path(folder, f"{unrelated_name(rng)}.jpg")
            ALTERATIONS[kind](Image.open(records[index].file)).save(path, quality=50)
            planted[kind].append((records[index], replace(records[index], path=path, digest=path.stem, photo_id=None)))
        records += [copy for pairs in planted.values() for _, copy in pairs]
        sets = {
            record: n for n, (members, _) in enumerate(connected(records, find_links(records))) for record in members
        }
    rows = ([kind, sum(sets[a] == sets[b] for a, b in pairs)] for kind, pairs in planted.items())
    print_table(["copy, at JPEG quality 50", f"found, of {copies}"], rows)


@app.command()
def speed(images: int = 50_000) -> None:
    """Time the grouping of small generated images, of which every fifth is a mirrored, darker copy."""
    rng, scenes = np.random.default_rng(0), {}
    with tempfile.TemporaryDirectory() as folder:
        for n in range(images * 4 // 5):
            image = Image.fromarray(draw_scene(rng)[0]).reduce(2)
            for version in [image, ALTERATIONS["darker"](ImageOps.mirror(image))] if n % 4 == 0 else [image]:
                scenes[name := unrelated_name(rng)] = n
                version.save(Path(folder, f"{name}.jpg"))
        records = load_dataset(ImageFolderReader(folder), [WHOLE_SET]).splits[WHOLE_SET]
        start = time.process_time()
        groups = find_groups(records, find_links(records))
        seconds = time.process_time() - start
    sources = [{scenes[record.file.stem] for record in group.records} for group in groups if group.records[1:]]
    right = sum(len(source) == 1 for source in sources)
    print(
        f"{len(records)} images: {seconds:.0f} s of CPU, {right} of {images // 5} copies, {len(sources) - right} false"
    )


def write_scenes(folder: Path, count: int, kinds: list[str], seed: int) -> None:
    """A flat folder of generated scenes, each with a copy of each of `kinds` under an unrelated name."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    for n in range(count):
        pixels, objects = draw_scene(np.random.default_rng([seed, n]))
        mirrored = [Annotation(name, [WIDTH - x2, y1, WIDTH - x1, y2]) for name, (x1, y1, x2, y2), *_ in objects]
        original = Image.fromarray(pixels)
        copies = [(ALTERATIONS[kind](original), mirrored if kind == "mirrored" else objects) for kind in kinds]
        for image, labels in [(original, objects), *copies]:
            path = folder / f"{unrelated_name(rng)}.jpg"
            image.save(path)
            path.with_suffix(".xml").write_bytes(voc_xml(path.name, (WIDTH, HEIGHT), labels))


def run_for_map(result: Path, *arguments: object) -> float:
    with suppress(SystemExit):
        rcnn(list(map(str, arguments)))
    return json.loads(result.read_text())["map"]


@app.command()
def scores(scenes: int = 200, seeds: int = 3) -> None:
    """Fit SVMs on generated scenes, with no copies and with three of each. Score new scenes for the truth."""
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_scenes(folder / "new", scenes, [], seed=10)
        for name, kinds in {"none": [], "three": ["mirrored", "darker", "brighter"]}.items():
            write_scenes(folder / name, scenes, kinds, seed=9)
            for seed in range(seeds):
                run = folder / f"{name}-{seed}"
                settings = f"data.root={folder / name}", f"run_dir={run}", f"cache_dir={folder}/cache", *QUICK
                own = run_for_map(run / "metrics.json", "train", "data=voc", f"data.split_seed={seed}", *settings)
                new = run / "new.json"
                rows.append(
                    [name, seed, own, run_for_map(new, "evaluate", run, "--data", folder / "new", "--json", new)]
                )
    print_table(["copies", "split seed", "the run's mAP", "mAP on new scenes"], rows)


if __name__ == "__main__":
    app()
