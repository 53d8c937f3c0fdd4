"""The `rcnn` command. Each subcommand imports its own work, so that --help answers at once."""

import gc
import io
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from rcnn.errors import RcnnError, complain

app = typer.Typer(
    help="R-CNN: train, evaluate and use object detectors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
hydra_command = app.command(context_settings={"ignore_unknown_options": True})

Overrides = Annotated[list[str] | None, Argument(help="Hydra overrides and flags.", show_default=False)]
DetectorPath = Annotated[Path, Argument(metavar="DETECTOR", help="A detector file, or a run folder.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")]
Format = Annotated[str | None, Option(help="voc, coco, yolo, labelme or cvat. Default: told from the files.")]
MinScore = Annotated[float | None, Option(min=0, max=1, help="Default: each class's own threshold.")]
Proposals = Annotated[Path | None, Option(help="A .json or .npz of boxes by image, in place of the proposer's.")]


@contextmanager
def _starting() -> Iterator[None]:
    """Torch and its kin are a million lasting objects. Searching them for garbage is a quarter of a short run."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@hydra_command
def train(overrides: Overrides = None) -> None:
    """Propose, fine-tune, fit SVMs and regressors, evaluate, and save a detector.

    \b
    rcnn train warp=anisotropic padding=16                  generated data, ResNet-18
    rcnn train experiment=best data.root=FOLDER             your own data
    rcnn train --multirun svm.negative_iou=0.2,0.3          a sweep
    rcnn train study=warp                                   or layers, classifier, regression, thresholds, segmentation
    rcnn train --cfg job                                    show every setting

    \b
    experiment=best|fast|paper   regions=crop|shared   trainer=auto|cpu|gpu|ddp   logger=csv|wandb|tensorboard
    backbone=resnet18|alexnet|vgg16|dinov2_small|dinov2_base|convnext_tiny|timm
    proposals=fast|single|quality|opencv|learned|file   refine=none|edges   tiles=auto|off|SIZE
    run_dir=FOLDER   cache_dir=FOLDER   seed=N
    """
    with _starting():
        from rcnn.cli.train import train_command
        from rcnn.reports.tracking import reporting_failed_point

    with reporting_failed_point():
        train_command(overrides or [])


@hydra_command
def pretrain(overrides: Overrides = None) -> None:
    """Train a backbone to classify root=FOLDER, which holds train/CLASS/* and val/CLASS/*."""
    with _starting():
        from rcnn.cli.launch import run_hydra
        from rcnn.cli.pretrain import pretrain

    run_hydra("pretrain", overrides or [], pretrain)


@hydra_command
def fetch(overrides: Overrides = None) -> None:
    """Download the data and weights that `rcnn train` needs with the same overrides."""
    with _starting():
        from rcnn.cli.launch import run_hydra
        from rcnn.cli.train import fetch

    run_hydra("config", overrides or [], fetch)


@app.command()
def sweep(
    name: Annotated[str, Argument(help="The grid to start from: warp, thresholds, layers, fast, or none.")],
    out: Annotated[Path, Option(help="The sweep file to write.")],
    overrides: Annotated[list[str] | None, Argument(help="Those of `rcnn train`. NAME=A,B makes NAME vary.")] = None,
) -> None:
    """Write a W&B sweep file for your own data and recipe, and check each of its points."""
    with _starting():
        from rcnn.cli.sweep import write_sweep

    write_sweep(name, overrides or [], out)


@app.command()
def detect(
    detector: DetectorPath,
    paths: Annotated[list[Path], Argument(help="Images, videos, and folders of them.")],
    json: Annotated[Path | None, Option(help="Write a JSON file.")] = None,
    csv: Annotated[Path | None, Option(help="Write a CSV file.")] = None,
    counts: Annotated[Path | None, Option(help="Write a CSV file that counts each class in each image.")] = None,
    coco: Annotated[Path | None, Option(help="Write a COCO results file.")] = None,
    coco_images: Annotated[Path | None, Option(help="A COCO file whose image ids --coco should use.")] = None,
    draw: Annotated[Path | None, Option(help="Write drawn images and videos into this folder.")] = None,
    voc: Annotated[Path | None, Option(help="Write VOC labels into this folder.")] = None,
    yolo: Annotated[Path | None, Option(help="Write YOLO labels into this folder.")] = None,
    masks: Annotated[Path | None, Option(help="Write class and object maps as PNGs into this folder.")] = None,
    every: Annotated[int, Option(min=1, metavar="N", help="Take every Nth frame of a video.")] = 1,
    min_score: MinScore = None,
    tiles: Annotated[str | None, Option(help="auto, off, or a tile's side in pixels. Default: as trained.")] = None,
    proposals: Proposals = None,
    device: Device = None,
) -> None:
    """Detect objects. With no output option, print them."""
    with _starting():
        from rcnn.cli.destinations import Destinations
        from rcnn.cli.detect import detect, load_detector

        loaded = load_detector(detector, device)
    destinations = Destinations(json, csv, counts, coco, draw, voc, yolo, masks)
    detect(loaded, paths, destinations, min_score, proposals, coco_images, tiles, every)


@app.command()
def quantise(
    detector: DetectorPath,
    out: Annotated[Path, Option(help="The new detector file.")],
    images: Annotated[Path | None, Argument(help="A folder of typical images, which a CNN's trunk needs.")] = None,
) -> None:
    """Copy a detector with an int8 trunk, which is quicker on a CPU."""
    with _starting():
        from rcnn.cli.export import quantise

    quantise(detector, images, out)


@app.command()
def export(
    detector: DetectorPath,
    onnx: Annotated[Path, Option(metavar="FILE", help="The ONNX file to write.")],
    int8: Annotated[bool, Option("--int8", help="Store the trunk in int8: smaller, and quicker on a CPU.")] = False,
    min_score: MinScore = None,
    images: Annotated[Path | None, Option(metavar="FOLDER", help="Typical images, for the check and for int8.")] = None,
) -> None:
    """Write one ONNX graph from pixels to final boxes, which runs with ONNX Runtime alone."""
    with _starting():
        from rcnn.cli.export import export

    export(detector, onnx, int8=int8, min_score=min_score, images=images)


@app.command()
def evaluate(
    source: Annotated[Path, Argument(help="A detector, a folder of comp4 files, or a COCO results file.")],
    data: Annotated[Path, Option(help="The labelled data.")],
    split: Annotated[str | None, Option(help="Default: the run's own test images, or the test split.")] = None,
    metric: Annotated[Literal["voc07", "voc12", "coco"] | None, Option(help="Default: the run's or data's.")] = None,
    json: Annotated[Path | None, Option(help="Write the scores to this file.")] = None,
    results: Annotated[Path | None, Option(help="Write comp4 files and coco.json into this folder.")] = None,
    format: Format = None,
    proposals: Proposals = None,
    device: Device = None,
) -> None:
    """Score detections against a labelled split."""
    with _starting():
        from rcnn.cli.evaluate import evaluate

    evaluate(source, data, format, split, metric, json, results, proposals, device)


@app.command()
def audit(
    data: Annotated[Path, Argument(help="A labelled data set.")],
    split: Annotated[list[str] | None, Option(help="Repeatable. Default: those that training would use.")] = None,
    against: Annotated[Path | None, Option(help="Another data set or image folder to find duplicates in.")] = None,
    against_split: Annotated[list[str] | None, Option(help="Repeatable. Default: all of it.")] = None,
    recall_images: Annotated[int, Option(min=0, help="Measure proposal recall on this many images.")] = 500,
    json: Annotated[Path | None, Option(help="Write the findings to this file.")] = None,
    draw: Annotated[Path | None, Option(help="Draw some of the images with their labels into this folder.")] = None,
    format: Format = None,
) -> None:
    """Look at a data set before training: counts, sizes, problems, proposal recall and duplicates."""
    with _starting():
        from rcnn.cli.audit import audit

    audit(data, format, split or [], against, against_split or [], recall_images, json, draw)


@app.command()
def compare(
    runs: Annotated[list[Path], Argument(help="Run folders, or folders of them.")],
    csv: Annotated[Path | None, Option(help="Write the table to this file.")] = None,
    plot: Annotated[Path | None, Option(help="Write a plot to this .png, .svg or .pdf.")] = None,
    paper: Annotated[bool, Option("--paper", help="Add the paper's AlexNet figures, where it has them.")] = False,
) -> None:
    """Print runs as a table of the settings that differ and their scores."""
    with _starting():
        from rcnn.cli.compare import compare

    compare(runs, csv, plot, with_paper=paper)


@app.command()
def units(
    detector: DetectorPath,
    data: Annotated[Path, Option(help="A labelled data set, or with no --split a folder of images.")],
    split: Annotated[str | None, Option(help="Best a split that the detector was not trained on.")] = None,
    unit: Annotated[list[str] | None, Option(help="ROW,COLUMN,CHANNEL; repeatable. Default: picked.")] = None,
    count: Annotated[int, Option(min=1, help="How many units to pick.")] = 8,
    top: Annotated[int, Option(min=1, help="How many regions to show for each.")] = 10,
    out: Annotated[Path, Option(help="The JPEG to write.")] = Path("units.jpg"),
    device: Device = None,
) -> None:
    """Show the regions that pool5 units respond to most."""
    with _starting():
        from rcnn.cli.detect import load_torch_detector
        from rcnn.cli.units import show_units

    show_units(load_torch_detector(detector, device), data, split, unit or [], count, top, out)


@app.command()
def review(
    run: Annotated[Path, Argument(help="A run folder.")],
    out: Annotated[Path, Option(help="The folder for the page, the corrected copy, or the ranking.")],
    json: Annotated[Path | None, Option(help="Also write the suspects, or the ranking, to this file.")] = None,
    top: Annotated[int, Option(min=1, help="How many suspects to list at most.")] = 200,
    apply: Annotated[Path | None, Option(help="Copy the data, with this file's decisions applied.")] = None,
    unlabelled: Annotated[Path | None, Option(help="Rank this folder's images, for labelling next.")] = None,
    data: Annotated[Path | None, Option(help="The labelled data. Default: the run's own.")] = None,
    trust: Annotated[bool, Option("--trust", help="Let the run name its own reader, proposer or loss.")] = False,
) -> None:
    """Find the labels that are probably wrong, and write a page on which to accept or dismiss each suggestion."""
    if apply and (json or unlabelled):
        raise RcnnError("--apply writes only the corrected copy; give --json or --unlabelled in another command")
    with _starting():
        from rcnn.cli.review import apply_decisions, open_subject, rank_unlabelled, review

    subject = open_subject(run, data, trust=trust)
    if apply:
        apply_decisions(subject, apply, out)
    elif unlabelled:
        rank_unlabelled(subject, unlabelled, out, json)
    else:
        review(subject, out, json, top)


@app.command()
def cache(
    cache_dir: Annotated[Path | None, Option(help="Default: RCNN_CACHE_DIR, or the user's cache folder.")] = None,
    older_than: Annotated[float | None, Option(min=0, help="Prune what was last used this many days ago.")] = None,
    max_gb: Annotated[float | None, Option(min=0, help="Prune the least recently used, down to this size.")] = None,
    kind: Annotated[str | None, Option(help="Prune only entries of this kind.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be pruned.")] = False,
) -> None:
    """Show what the cache holds, and prune it. Running jobs compute again whatever they miss."""
    with _starting():
        from rcnn.cli.cache import show_cache

    show_cache(cache_dir, older_than, max_gb, kind, dry_run)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack a class name's letters
    log = logging.getLogger("rcnn")
    log.handlers, log.propagate = [logging.StreamHandler(sys.stdout)], False
    log.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="rcnn")
    except (RcnnError, OSError) as error:
        sys.exit(complain(error))
