"""A trunk with 8-bit weights and activations, exported from the torch one and run by ONNX Runtime."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from rcnn.errors import RcnnError
from rcnn.model.graphs import Input, open_session, parse, trace, with_int8_convolutions, with_int8_matrices


class Int8Trunk(nn.Module):
    """On a CPU this runs `graph`, the bytes of an ONNX model. A GPU runs the `exact` trunk that it was made from.

    Detector files up to format 3 kept no exact trunk beside the graph, and so they run the graph everywhere.
    """

    def __init__(self, exact: nn.Module | None, graph: bytes = b"") -> None:
        super().__init__()
        self.exact, self.graph = exact, graph

    @cached_property
    def session(self) -> onnxruntime.InferenceSession:
        try:
            return open_session(parse(self.graph))
        except Exception as error:  # neither library's errors have a base of their own
            raise RcnnError(f"the int8 trunk cannot be loaded: {error}") from error

    def forward(self, images: Tensor) -> Tensor:
        if self.exact is not None and not images.is_cpu:
            return self.exact(images)
        name = self.session.get_inputs()[0].name
        (maps,) = self.session.run(None, {name: _channels_last(images).cpu().numpy()})
        return torch.from_numpy(maps).permute(0, 3, 1, 2).to(images.device)

    # The graph is no buffer, which would be copied to the GPU, and between ranks in every step.
    def _save_to_state_dict(self, state: Any, prefix: str, *_: Any) -> None:
        state[f"{prefix}graph"] = torch.frombuffer(bytearray(self.graph), dtype=torch.uint8)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        if f"{prefix}graph" in state:
            self.graph = state.pop(f"{prefix}graph").numpy().tobytes()

    def __getstate__(self) -> dict[str, Any]:
        """A session cannot be copied to another process, which opens its own."""
        return {name: value for name, value in super().__getstate__().items() if name != "session"}


def _channels_last(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).contiguous()


class _ChannelsLast(nn.Module):
    """Both our crops and the runtime's int8 kernels have their channels last, so that neither transposes."""

    def __init__(self, trunk: nn.Module) -> None:
        super().__init__()
        self.trunk = trunk

    def forward(self, images: Tensor) -> Tensor:
        return self.trunk(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def trace_trunk(trunk: nn.Module, images: Input) -> onnx.ModelProto:
    """Return the float graph of a trunk. Its input and its output have their channels last, as `images` must."""
    return trace(_ChannelsLast(trunk).eval(), images)


def needs_examples(trunk: nn.Module) -> bool:
    """A transformer is quantised from its weights alone. Convolutions are quick only if their ranges are known."""
    convolved = sum(layer.weight.numel() for layer in trunk.modules() if isinstance(layer, nn.Conv2d))
    multiplied = sum(layer.weight.numel() for layer in trunk.modules() if isinstance(layer, nn.Linear))
    return convolved > multiplied


def quantised(trunk: nn.Module, images: Input, examples: Sequence[Tensor] = ()) -> Int8Trunk:
    """Quantise a trunk. If it `needs_examples`, they are typical `[N, 3, H, W]` inputs."""
    model = trace_trunk(trunk, images)
    if needs_examples(trunk):
        model = with_int8_convolutions(model, (_channels_last(batch).numpy() for batch in examples))
    else:
        model = with_int8_matrices(model)
    return Int8Trunk(trunk, model.SerializeToString())
