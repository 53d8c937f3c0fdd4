"""Fetching PASCAL VOC."""

import tarfile
from pathlib import Path

from filelock import FileLock
from torchvision.datasets.utils import download_and_extract_archive
from torchvision.datasets.voc import DATASET_YEAR_DICT

from rcnn.data.voc import VocReader
from rcnn.errors import RcnnError


def fetch_voc(root: str | Path, year: str) -> VocReader:
    """Read VOC `year` from `root`, after downloading or unpacking whatever is not there yet."""
    root = Path(root).expanduser()
    data = root / "VOCdevkit" / f"VOC{year}"
    if (root / "ImageSets").is_dir():
        return VocReader(root)
    if (root / data.name).is_dir():
        return VocReader(root / data.name)
    # Only 2007 has public test labels.
    for key, split in [(year, "trainval"), *([("2007-test", "test")] if year == "2007" else [])]:
        archive, unfinished = DATASET_YEAR_DICT[key], root / f".{key}.unfinished"
        if (data / f"ImageSets/Main/{split}.txt").exists() and not unfinished.exists():
            continue
        try:
            with FileLock(root / ".lock"):
                if unfinished.exists() or not (data / f"ImageSets/Main/{split}.txt").exists():
                    unfinished.touch()
                    download_and_extract_archive(archive["url"], root, filename=archive["filename"], md5=archive["md5"])
                    unfinished.unlink()
        except (OSError, RuntimeError, tarfile.TarError) as error:
            raise RcnnError(
                f"cannot fetch VOC {year} from {archive['url']} ({error}). Put {archive['filename']} in {root}, "
                "or use an unpacked copy with data=voc data.root=FOLDER."
            ) from error
    return VocReader(data)
