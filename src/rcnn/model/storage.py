"""The detector file: safetensors, with a JSON header under the metadata key "rcnn"."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from rcnn.errors import RcnnError
from rcnn.files import write_bytes
from rcnn.model.backbone import Architecture
from rcnn.model.encoder import Encoding
from rcnn.model.postprocess import Postprocess

FORMAT = 2  # format 1 had no neck, margin or int8


@dataclass
class Header:
    classes: list[str]
    category_ids: list[int | str]
    search: dict[str, Any] | None
    """The search's `kind` and settings, or None if proposals came from a file."""
    architecture: Architecture
    encoding: Encoding
    layer: str
    softmax: bool
    postprocess: Postprocess
    int8: bool = False
    """Whether the trunk is an ONNX graph."""
    images: dict[str, list[str]] = field(default_factory=dict)


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    write_bytes(path, serialise(tensors, metadata))


def serialise(tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    return safetensors.torch.save({name: value.cpu().contiguous() for name, value in tensors.items()}, metadata)


def write_detector(path: Path, header: Header, tensors: dict[str, Tensor]) -> None:
    fields = {"format": FORMAT, **TypeAdapter(Header).dump_python(header, mode="json")}
    write_tensors(path, tensors, {"rcnn": json.dumps(fields)})


def read_detector(path: Path) -> tuple[Header, dict[str, Tensor]]:
    if not path.is_file():
        raise RcnnError(f"there is no detector file at {path}")
    try:
        with safetensors.safe_open(path, "pt") as stored:
            fields = json.loads((stored.metadata() or {})["rcnn"])
            if fields["format"] > FORMAT:
                raise RcnnError(f"{path} has format {fields['format']}, but this rcnn reads up to {FORMAT}; upgrade it")
            return TypeAdapter(Header).validate_python(fields), safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise RcnnError(f"{path} is cut off, or is not a safetensors file ({error})") from error
    except (KeyError, TypeError, RecursionError, json.JSONDecodeError, ValidationError) as error:
        raise RcnnError(f"{path} is a safetensors file, but not an rcnn detector") from error
