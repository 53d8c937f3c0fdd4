"""Features at 8 bits a value."""

import torch
from torch import Tensor

Packed = tuple[Tensor, Tensor]
"""Packed features are `[N, D]` uint8 codes, and each row's `[N, 2]` lowest value and step."""


def pack(features: Tensor) -> Packed:
    low, high = features.amin(dim=1, keepdim=True), features.amax(dim=1, keepdim=True)
    step = ((high - low) / 255).clamp(min=torch.finfo(torch.float32).tiny)
    return (features - low).div_(step).round_().to(torch.uint8), torch.cat([low, step], dim=1)


def unpack(codes: Tensor, ranges: Tensor) -> Tensor:
    return codes.float().mul_(ranges[:, 1:]).add_(ranges[:, :1])
