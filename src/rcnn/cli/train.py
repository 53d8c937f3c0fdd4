"""rcnn train, and rcnn fetch."""

import logging
from collections.abc import Sequence
from dataclasses import asdict

from rcnn.cli.assembly import backbone_from, dataset_from, experiment_from
from rcnn.cli.launch import is_first_rank, is_multirun, open_job, prepare_process, run_folder, run_hydra
from rcnn.cli.schema import RunConfig
from rcnn.data.records import Dataset
from rcnn.detector import FILE_NAME
from rcnn.files import write_json
from rcnn.reports.comparison import Comparison, Run
from rcnn.reports.run_report import RunReport
from rcnn.reports.tables import print_ap, print_notes, print_table
from rcnn.reports.tracking import log_report
from rcnn.training.callbacks import pipeline
from rcnn.training.datamodules import RegionDataModule
from rcnn.training.experiment import Experiment
from rcnn.training.fitting import fit
from rcnn.training.module import RegionClassifier
from rcnn.training.run_folder import flat

log = logging.getLogger(__name__)


def _introduce(config: RunConfig) -> None:
    data, backbone = config.data.root or "generated shapes", config.backbone
    log.info("Data: %s. Choose with data=voc|coco|yolo data.root=FOLDER, or data=voc2007.", data)
    log.info(
        "Backbone: %s (%s weights), regions=%s, on %s. Choose with backbone=NAME, or experiment=best|fast|paper.",
        *(backbone.name, backbone.weights, config.regions, config.trainer.device_type),
    )


def _summarise(dataset: Dataset) -> None:
    for role, records in dataset.splits.items():
        log.info(
            "  %s: %d images, %d objects (%s)",
            role,
            len(records),
            dataset.object_counts(role).sum(),
            dataset.origins[role],
        )
    print_notes(dataset.notes)


def run(config: RunConfig) -> Experiment:
    """One whole run: propose, fine-tune, cache, fit, evaluate, report."""
    prepare_process(config)
    _introduce(config)
    dataset = dataset_from(config.data)
    _summarise(dataset)
    experiment = experiment_from(config, dataset, run_folder(config))
    folder, finetune = experiment.run_dir, config.finetune
    outputs, batch_size = [*dataset.classes, "background"], finetune.positives + finetune.negatives
    module = RegionClassifier(experiment.encoder, outputs, batch_size, finetune, config.seed)
    # Named by everything that shapes the weights, so that it is never resumed after a label has changed.
    checkpoint = folder / "checkpoints" / f"{experiment.tuned_weights.digest}.ckpt"

    with open_job(config) as logger:
        fit(module, RegionDataModule(experiment), pipeline(experiment), config.trainer, logger, checkpoint)
        if is_first_rank():
            write_json(
                folder / "splits.json",
                {role: [r.id for r in records] for role, records in dataset.splits.items()},
            )
            report = RunReport(experiment, config.report.similar)
            report.write(flat(asdict(config)), config.report.pictures)
            log_report(logger, report, config.logger.pictures)
            print_ap(dataset.classes, {name: outcome.scores for name, outcome in report.variants.items()})
            log.info("Detector: %s\nReport:   %s", folder / FILE_NAME, folder / "report.html")
            log.info("Beside them: metrics.json, config.yaml, pictures/ and results/.")
    return experiment


def train(arguments: Sequence[str]) -> None:
    """Run each job. A multirun ends with a table of its jobs."""
    swept: list[Run] = []

    def job(config: RunConfig) -> None:
        folder = run(config).run_dir
        if is_multirun():
            swept.append(Run.read(folder))

    run_hydra("config", arguments, job)
    if swept:
        comparison = Comparison(swept, with_paper=any(word.startswith("study=") for word in arguments))
        print_table(comparison.header, comparison.rows)


def fetch(config: RunConfig) -> None:
    prepare_process(config)
    _summarise(dataset_from(config.data))
    backbone_from(config)
    log.info(
        "The data and the weights of %s are here. Set HF_HUB_OFFLINE=1 where there is no network.",
        config.backbone.name,
    )
