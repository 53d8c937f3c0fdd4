"""rcnn train and rcnn fetch, and training from Python."""

import logging
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pytorch_lightning as pl
import torch

from rcnn.cli.launch import compose, is_first_rank, open_job, prepare_process, run_folder, run_hydra
from rcnn.config.conflicts import refuse_unread, unread_with
from rcnn.config.overrides import as_overrides
from rcnn.config.schema import RunConfig, as_plain
from rcnn.config.stored import start_of
from rcnn.config.targets import build, build_callbacks, build_loss, build_proposer
from rcnn.data.reader import Reader
from rcnn.data.records import Dataset
from rcnn.data.splits import links_among, load_splits
from rcnn.model.detector import FILE_NAME
from rcnn.pipeline.cross_validation import cross_validate
from rcnn.pipeline.encoding import backbone_for
from rcnn.pipeline.folds import make_folds
from rcnn.pipeline.job import Built, Job, OwnParts
from rcnn.pipeline.masking import require_masks
from rcnn.pipeline.result import Run
from rcnn.pipeline.run import train_detector
from rcnn.pipeline.run_folder import flat, publishing, refuse_data_folder
from rcnn.pipeline.segmenting import train_segmenter
from rcnn.pipeline.start import Start
from rcnn.reports import answers
from rcnn.reports.comparison import Comparison, StoredRun
from rcnn.reports.run_report import RunReport
from rcnn.reports.tables import print_ap, print_mask_scores, print_notes, print_table
from rcnn.reports.tracking import log_report

log = logging.getLogger(__name__)


def train(*overrides: str, callbacks: Sequence[pl.Callback] = (), **settings: Any) -> Run:
    """Train a detector, and return the finished run, which has a `detector`, `metrics` and a `run_dir`.

    The overrides are those of the command line, and keyword arguments say the same in Python:

        rcnn.train("experiment=fast", data={"root": "my-data"}, padding=8)
    """
    return run(compose([*overrides, *as_overrides(settings)]), callbacks)


def run(config: RunConfig, callbacks: Sequence[pl.Callback] = ()) -> Run:
    """Build what the config names, run the method, and write the results."""
    prepare_process(config)
    torch.manual_seed(config.seed)
    # A callback that is given as an object could do anything, so the weights that it saw are never used again.
    given = [Built(callback, uuid.uuid4().hex) for callback in callbacks]
    parts = OwnParts(
        build_proposer(config.proposals), build_loss(config.finetune.loss), build_callbacks(config.callbacks) + given
    )
    start = start_of(config)
    reader, dataset = _load_data(config, start)
    refuse_unread(config, unread_with(config, dataset, parts.proposer.value))
    log.info(
        "Backbone: %s (%s weights), regions=%s, on %s. Choose with backbone=NAME, or experiment=best|fast|paper.",
        *(config.backbone.name, config.backbone.weights, config.regions, config.trainer.device_type),
    )
    with open_job(config) as job:
        if config.masks == "regions":
            finished = train_segmenter(job, config, dataset, parts)
        elif config.data.folds:
            links, _ = links_among(dataset.splits["train"], config.data.group, reader.root)
            folds = make_folds(dataset.splits["train"], links, config.data.folds, config.data.split_seed)
            finished = cross_validate(job, config, dataset, parts, folds)
        else:
            finished = train_detector(job, config, dataset, parts, start)
        if is_first_rank():
            _publish(finished, config, job)
    return finished


def _load_data(config: RunConfig, start: Start) -> tuple[Reader, Dataset]:
    log.info("Data: %s. Choose with data.root=FOLDER, or data=voc2007.", config.data.root or "generated shapes")
    reader = build(config.data.reader, "data.reader")
    reader.with_masks = config.masks != "none"
    dataset = load_splits(reader, config.data, learned=set(start.learned_images))
    refuse_data_folder(run_folder(config), reader.root, [r.file for split in dataset.splits.values() for r in split])
    for role, records in dataset.splits.items():
        objects = dataset.object_counts(role).sum()
        log.info("  %s: %d images, %d objects (%s)", role, len(records), objects, dataset.origins[role])
    if reader.with_masks:
        counts = (f"{sum(r.has_masks for r in records)} {role}" for role, records in dataset.splits.items())
        log.info("  Masks: in %s images", ", ".join(counts))
    print_notes(dataset.notes)
    require_masks(config, dataset)
    return reader, dataset


def _publish(finished: Run, config: RunConfig, job: Job) -> None:
    has_regression = config.masks != "regions" and (config.bbox.enabled or config.refine != "none")
    aim = replace(config.thresholds, aim="counts") if config.masks == "regions" else config.thresholds
    report = RunReport(finished, config.report.similar, has_regression=has_regression, aim=aim)
    with publishing(job.folder, as_plain(config)) as folder:
        finished.write(folder)
        report.write(folder, flat(as_plain(config)), config.report.pictures)
    job.log(finished.logged_figures())
    log_report(job.logger, report, config.logger.get("pictures", 0))
    print_ap(finished.dataset.classes, {name: outcome.scores for name, outcome in report.variants.items()})
    if "test" in finished.mask_scores:
        print_mask_scores(finished.dataset.classes, finished.mask_scores["test"])
    if report.outcome.scores.map is not None:
        log.info("At the stored thresholds, which aim for %s:", aim)
        print_table(answers.HEADER, answers.rows_of(finished.counts["test"], finished.dataset.classes))
        for sentence in report.advice:
            log.info("Next: %s", sentence)
    log.info("Detector: %s\nReport:   %s", job.folder / FILE_NAME, job.folder / "report.html")
    log.info("Beside them: metrics.json, config.yaml, pictures/ and results/.")


def train_command(arguments: Sequence[str]) -> None:
    """Run each job. A multirun ends with a table of its jobs."""
    swept: list[StoredRun] = []

    def job(config: RunConfig) -> None:
        folder = run(config).run_dir
        if config.is_multirun:
            swept.append(StoredRun.read(folder))

    run_hydra("config", arguments, job)
    if swept:
        Comparison(swept, with_paper=any(word.startswith("study=") for word in arguments)).print()


def fetch(config: RunConfig) -> None:
    prepare_process(config)
    _load_data(config, Start())
    backbone_for(config)
    log.info(
        "The data and the weights of %s are here. Set HF_HUB_OFFLINE=1 where there is no network.",
        config.backbone.name,
    )
