"""Logging a run to Weights & Biases."""

import logging
import os
import shlex
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt
from pytorch_lightning.loggers import Logger, WandbLogger

from rcnn.errors import RcnnError
from rcnn.files import write_text
from rcnn.reports.plots import RECALLS
from rcnn.reports.run_report import RunReport

log = logging.getLogger(__name__)

_opened_points: set[str | None] = set()
"""These are the ids that an agent gave to runs which got as far as opening their logger."""


@dataclass(frozen=True)
class Wandb:
    project: str | None = None
    """The run is logged to this W&B project. Under a sweep agent, the sweep file's project takes its place."""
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
        _opened_points.add(os.environ.get("WANDB_RUN_ID"))
        run = self._start(folder, config)
        run.define_metric("trainer/global_step")
        for split in ("train", "val"):
            run.define_metric(f"{split}/*", step_metric="trainer/global_step")
        run.define_metric("mining/*", step_metric="mining/round")
        try:
            yield WandbLogger(experiment=run, save_dir=folder)
        except BaseException as error:
            _fail(run, error)
            raise
        run.finish()  # or the next job of a multirun would log into this run

    def _start(self, folder: Path, config: Mapping[str, Any]) -> Any:
        wandb = _import_wandb()
        mode = _mode(wants_offline=self.offline)
        if mode == "offline":
            log.info("W&B is offline. To upload this run later: wandb login && wandb sync %s", _offline_runs(folder))
        place = {} if _is_sweep_point() else {"project": self.project, "entity": self.entity}  # a sweep has its own
        start = partial(
            wandb.init,
            **place,
            group=self.group,
            name=folder.resolve().name,
            dir=folder,
            mode=mode,
            config={"rcnn": dict(config)},  # under a key of its own, because a sweep locks the keys that it sets
        )
        try:
            if mode in ("offline", "disabled") or "WANDB_RUN_ID" in os.environ:  # an agent names its runs
                return start()
            return _resume(start, folder / "logs/wandb-id")
        except wandb.Error as error:
            raise RcnnError(
                f"cannot start W&B: {error}\nTo log into the run's folder without a server, set logger.offline=true."
            ) from error


def _is_sweep_point() -> bool:
    """Tell whether a sweep agent has started this process."""
    return "WANDB_SWEEP_ID" in os.environ


def _import_wandb() -> Any:
    """Runs with other loggers are spared the second that this takes."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # it reports to Sentry even when offline
    import wandb

    return wandb


def _mode(*, wants_offline: bool) -> str:
    """Return the mode that WANDB_MODE or W&B's own settings choose, but "offline" where we may not reach a server."""
    wandb = _import_wandb()
    chosen = wandb.setup().settings.mode
    if chosen == "disabled":
        return chosen
    if wants_offline or chosen in ("offline", "dryrun") or not wandb.login(prompt=False, verify=False):
        return "offline"
    return chosen


def _resume(start: Callable[..., Any], id_file: Path) -> Any:
    """Go on in the W&B run that this folder was logged to, or start one if there is none or it has been deleted."""
    if id_file.exists():
        try:
            return start(id=id_file.read_text(), resume="allow")
        except _import_wandb().Error as error:
            if "previously created and deleted" not in str(error):  # W&B has no class for this refusal
                raise
            log.info("This folder's W&B run has been deleted on the server, so a new one is started.")
    write_text(id_file, uuid.uuid4().hex[:12])
    return start(id=id_file.read_text(), resume="allow")


@contextmanager
def reporting_failed_point() -> Iterator[None]:
    """Tell the server if a sweep's point fails before it has a logger, as with a wrong setting or missing data.

    The agent does not, so the point would seem to be running until the server gave up on it, and show no cause.
    """
    try:
        yield
    except (Exception, SystemExit) as error:
        cause = error.__context__ if isinstance(error, SystemExit) else error  # commands exit on their errors
        is_agents_child = _is_sweep_point() and os.environ.get("LOCAL_RANK", "0") == "0"
        if cause and is_agents_child and os.environ.get("WANDB_RUN_ID") not in _opened_points:
            wandb = _import_wandb()
            with suppress(wandb.Error):  # the point's own error is the one to show
                _fail(wandb.init(mode=_mode(wants_offline=False)), cause)
        raise


def _fail(run: Any, cause: BaseException) -> None:
    run.summary["error"] = str(cause) or type(cause).__name__
    run.finish(exit_code=1)


def _offline_runs(folder: Path) -> str:
    return shlex.quote(str(folder / "wandb")) + "/offline-run-*"


def log_report(logger: Logger, report: RunReport, picture_count: int) -> None:
    """Log precision-recall curves and drawn images, for the loggers that can show them."""
    if not isinstance(logger, WandbLogger):
        return
    wandb = _import_wandb()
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
