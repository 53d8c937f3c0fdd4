"""A frozen trunk in bfloat16 on a CPU, without the two costs that would take half of a transformer's time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_QUERIES = 1024  # at a time, so that memory grows with the tokens and not with their square
_rounded_weights = WeakIdKeyDictionary()


def has_bfloat16() -> bool:
    """Tell whether this CPU computes in bfloat16. With `ONEDNN_MAX_CPU_ISA=AVX2`, torch uses none that does."""
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _rounded(weight: Tensor) -> Tensor:
    """A frozen weight in bfloat16. Autocast would round it again on every pass."""
    if weight.requires_grad or weight.is_inference() or weight.dtype != torch.float32:
        return weight
    version, rounded = _rounded_weights.get(weight, (None, None))
    if version != weight._version:
        rounded = weight.bfloat16()
        _rounded_weights[weight] = weight._version, rounded
    return rounded


def attention_by_head(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Compute attention of `[N, heads, tokens, width]` tensors.

    Without AMX, torch's fused kernel is as slow as in float32.
    """
    keys = keys - keys.mean(dim=2, keepdim=True)  # the softmax is the same, and smaller logits lose less to rounding
    heads = zip(*(part.flatten(0, 1) for part in (queries * queries.shape[3] ** -0.5, keys, values)), strict=True)
    rows = [(some @ k.T).softmax(dim=1) @ v for q, k, v in heads for some in q.split(_QUERIES)]
    return torch.cat(rows).unflatten(0, queries.shape[:3])


class FrozenBfloat16(TorchFunctionMode):
    """Enter it within autocast, and with no gradients."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and len(args) > 1:
            return func(args[0], _rounded(args[1]), *args[2:], **kwargs)
        if func is F.scaled_dot_product_attention and not torch.cpu._is_amx_tile_supported():
            has_options = len(args) != 3 or any(isinstance(value, Tensor) or value for value in kwargs.values())
            # One whole image, with keys for each head. Many small windows are better fused.
            if not has_options and all(part.shape[:-2] == (1, args[0].shape[1]) for part in args):
                return attention_by_head(*args)
        return func(*args, **kwargs)
