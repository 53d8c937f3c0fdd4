"""Logging a run to Weights & Biases."""

import logging
import os
import shlex
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt
from pytorch_lightning.loggers import Logger, WandbLogger

from rcnn.errors import RcnnError
from rcnn.files import write_text
from rcnn.reports.plots import RECALLS
from rcnn.reports.run_report import RunReport

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Wandb:
    project: str | None = None
    """The run is logged to this W&B project."""
    entity: str | None = None
    """The project belongs to this user or team. Null is the account's default."""
    group: str | None = None
    """W&B shows runs of one group together."""
    offline: bool = False
    """If true, the run is logged into its own folder. With no API key, that happens anyway."""
    pictures: NonNegativeInt = 0
    """This many test images are uploaded, with their boxes."""

    @contextmanager
    def open(self, folder: Path, config: Mapping[str, Any]) -> Iterator[Logger]:
        run, exit_code = _start_wandb(self, folder, config), 1
        run.define_metric("trainer/global_step")
        for split in ("train", "val"):
            run.define_metric(f"{split}/*", step_metric="trainer/global_step")
        run.define_metric("mining/*", step_metric="mining/round")
        try:
            yield WandbLogger(experiment=run, save_dir=folder)
            exit_code = 0
        finally:
            run.finish(exit_code)  # or the next job of a multirun would log into this run


def _start_wandb(tracking: Wandb, folder: Path, config: Mapping[str, Any]) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # it reports to Sentry even when offline
    import wandb

    wanted_offline = tracking.offline or os.environ.get("WANDB_MODE") in ("offline", "dryrun")
    mode: Any = None
    if wanted_offline or not wandb.login(prompt=False, verify=False):
        mode = "offline"
        log.info("W&B is offline. To upload this run later: wandb login && wandb sync %s", _offline_runs(folder))

    # A resumed run goes on in the same W&B run, unless a sweep agent has named one.
    id_file, resumable = folder / "logs/wandb-id", mode is None and "WANDB_RUN_ID" not in os.environ
    if resumable and not id_file.exists():
        write_text(id_file, uuid.uuid4().hex[:12])
    try:
        return wandb.init(
            project=tracking.project,
            entity=tracking.entity,
            group=tracking.group,
            name=folder.resolve().name,
            dir=folder,
            mode=mode,
            id=id_file.read_text() if resumable else None,
            resume="allow" if resumable else None,
            config={"rcnn": dict(config)},  # under a key of its own, because a sweep locks the keys that it sets
        )
    except wandb.Error as error:
        raise RcnnError(f"cannot start W&B ({error}); with no network, set logger.offline=true") from error


def _offline_runs(folder: Path) -> str:
    return shlex.quote(str(folder / "wandb")) + "/offline-run-*"


def log_report(logger: Logger, report: RunReport, picture_count: int) -> None:
    """Log precision-recall curves and drawn images, for the loggers that can show them."""
    if not isinstance(logger, WandbLogger):
        return
    import wandb

    media: dict[str, Any] = {}
    if curves := report.outcome.scores.curves:
        precisions = [curve.precision_at(RECALLS).tolist() for curve in curves.values()]
        media["test/pr_curves"] = wandb.plot.line_series(
            RECALLS.tolist(), precisions, list(curves), "Precision", "recall"
        )
    if picture_count:
        records = enumerate(report.records[:picture_count])
        media["test/pictures"] = [
            wandb.Image(report.picture(image), caption=record.file.name) for image, record in records
        ]
    logger.experiment.log(media)
