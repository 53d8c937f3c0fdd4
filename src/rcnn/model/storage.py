"""The detector file: safetensors, with a JSON header under the metadata key "rcnn"."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import TypeAdapter, ValidationError

from rcnn.errors import RcnnError
from rcnn.files import write_bytes
from rcnn.model.migration import to_format_3
from rcnn.model.tiling import Tiling
from rcnn.tensors import Tensors, content, is_intact, serialise

FORMAT = 4


@dataclass
class StoredPart:
    kind: str
    settings: dict[str, Any]
    parts: list["StoredPart"] = field(default_factory=list)


@dataclass
class Header:
    classes: list[str]
    category_ids: list[int | str]
    images: dict[str, list[str]]
    encoder: StoredPart
    proposer: StoredPart
    stages: list[StoredPart]
    tiling: Tiling


def write_detector(path: Path, header: Header, tensors: Tensors) -> None:
    write_bytes(path, serialise(tensors, {"rcnn": json.dumps({"format": FORMAT, **asdict(header)})}))


def read_detector(path: Path) -> tuple[Header, Tensors]:
    if not path.is_file():
        raise RcnnError(f"there is no detector file at {path}")
    try:
        with safetensors.safe_open(path, "pt") as stored:
            metadata = stored.metadata() or {}
        fields = json.loads(metadata["rcnn"])
        if fields["format"] > FORMAT:
            raise RcnnError(f"{path} has format {fields['format']}, but this rcnn reads up to {FORMAT}; upgrade it")
        tensors = safetensors.torch.load_file(path)
        if fields["format"] < 3:
            fields, tensors = to_format_3(fields, tensors)
        elif not is_intact(tensors, metadata):
            raise RcnnError(f"{path} is damaged: it does not match its checksum")
        return TypeAdapter(Header).validate_python(fields), content(tensors)
    except safetensors.SafetensorError as error:
        raise RcnnError(f"{path} is cut off, or is not a safetensors file ({error})") from error
    except (KeyError, IndexError, TypeError, RecursionError, json.JSONDecodeError, ValidationError) as error:
        raise RcnnError(f"{path} is a safetensors file, but is damaged or is not an rcnn detector") from error
