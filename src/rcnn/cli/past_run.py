"""What `rcnn evaluate` must know of the run that made a detector, to score it as that run did."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rcnn.data.records import Record
from rcnn.data.text import read_json

Images = Mapping[str, Sequence[str]]
"""These are the digests of a run's image files, by role: train, val and test."""


@dataclass
class _SplitIds:
    train: list[str | int]
    val: list[str | int]
    test: list[str | int]


@dataclass(frozen=True)
class PastRun:
    """These are the settings that bear on a run's test figure. The defaults serve where there is no run folder."""

    folder: Path | None = None
    metric: str = "voc07"
    classes: list[str] | None = None
    check_sizes: bool = True
    split_names: tuple[str | None, str | None, str | None] = (None, None, None)
    """These are the splits that the user named for training, validation and testing."""
    stored_proposal_limit: int | None = None

    @staticmethod
    def of(source: Path) -> "PastRun":
        """Return the run that `source` is the folder, the detector file or the results of."""
        folder = source.absolute()
        for name in ("coco.json", "results", "detector.safetensors"):
            folder = folder.parent if folder.name == name and not (folder / "config.yaml").is_file() else folder
        if not all((folder / name).is_file() for name in ("config.yaml", "metrics.json")):
            return PastRun()
        from rcnn.pipeline.run_folder import flat, read_config  # imports torch, which other results do not need

        settings = flat(read_config(folder))
        return PastRun(
            folder,
            settings.get("evaluation.metric", PastRun.metric),
            settings.get("data.classes"),
            settings.get("data.check_sizes", PastRun.check_sizes),
            (settings.get("data.train_split"), settings.get("data.val_split"), settings.get("data.test_split")),
            settings.get("proposals.limit") if settings.get("proposals.path") else None,
        )

    def images_by_id(self, origins: Mapping[str, str], read: Callable[[str], list[Record]]) -> Images:
        """The run's images by the ids in its `splits.json`, or none unless each role's origin has them all."""
        if self.folder is None or not (self.folder / "splits.json").is_file():
            return {}
        images = {}
        for role, ids in vars(read_json(self.folder / "splits.json", _SplitIds)).items():
            digests = {record.id: record.digest for record in read(origins[role])}
            if not digests.keys() >= set(ids):
                return {}
            images[role] = [digests[id] for id in ids]
        return images


def among(records: Sequence[Record], digests: Sequence[str]) -> list[Record]:
    """Return the records that have these digests. Of identical files, only as many are taken as are listed."""
    wanted, found = Counter(digests), []
    for record in records:
        if wanted[record.digest] > 0:
            wanted[record.digest] -= 1
            found.append(record)
    return found
