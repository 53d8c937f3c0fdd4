"""Hashing tensors, and storing them with a checksum."""

import numpy as np
import safetensors.torch
import torch
import xxhash
from torch import Tensor

Tensors = dict[str, Tensor]
CHECKSUM = "checksum"


def digest(*parts: object) -> str:
    """Hash arrays, tensors, dicts of them, and values whose repr says all about them.

    Stored detectors are checked with this, so the result for text and for dicts of tensors must never change.
    """
    state = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, dict):
            part = [(name, digest(value)) for name, value in sorted(part.items())]
        if isinstance(part, Tensor):
            part = part.detach().cpu().numpy()
        if isinstance(part, np.ndarray):
            state.update(np.ascontiguousarray(part).ravel().view(np.uint8).data)
            part = part.shape, part.dtype.str
        state.update(f"{part!r};".encode())
    return state.hexdigest()


def _checksum(tensors: Tensors, metadata: dict[str, str]) -> Tensor:
    return torch.tensor(list(bytes.fromhex(digest(tensors, metadata))), dtype=torch.uint8)


def serialise(tensors: Tensors, metadata: dict[str, str] | None = None) -> bytes:
    """Return a safetensors file in which one more tensor is the checksum of all else."""
    tensors = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    return safetensors.torch.save(tensors | {CHECKSUM: _checksum(tensors, metadata or {})}, metadata)


def is_intact(tensors: Tensors, metadata: dict[str, str] | None = None) -> bool:
    return CHECKSUM in tensors and torch.equal(tensors[CHECKSUM], _checksum(content(tensors), metadata or {}))


def content(tensors: Tensors) -> Tensors:
    return {name: value for name, value in tensors.items() if name != CHECKSUM}
