"""A trunk with 8-bit weights and activations, exported from the torch one and run by ONNX Runtime."""

import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from rcnn.errors import RcnnError

_CALIBRATION_BATCH = 16


def _require(*packages: str) -> None:
    if not all(map(find_spec, packages)):
        raise RcnnError(f"int8 needs the extra of that name: pip install {' '.join(packages)}")


def _self_contained(graph: bytes) -> bytes:
    """Return an ONNX model without its exporter's notes, which hold local paths. Refuse one that names other files."""
    import onnx
    from google.protobuf.message import Message

    model = onnx.load_from_string(graph)
    pending: list[Any] = [model]
    while pending:
        message = pending.pop()
        is_external = isinstance(message, onnx.TensorProto) and (message.external_data or message.data_location)
        if is_external or getattr(message, "op_type", "") == "EPContext":
            raise ValueError("it refers to data in another file")
        for field, value in message.ListFields():
            if field.name == "metadata_props":
                message.ClearField(field.name)
            elif field.message_type:
                pending += [value] if isinstance(value, Message) else value
    return model.SerializeToString()


class Int8Trunk(nn.Module):
    """The trunk's state is the bytes of an ONNX model, whose input and output have their channels last."""

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        self.load_graph(state.pop(f"{prefix}graph").numpy().tobytes())

    def load_graph(self, graph: bytes) -> None:
        _require("onnx", "onnxruntime")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.load_model_format", "ONNX")  # the format that was checked
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores in between
        if not torch.cpu._is_vnni_supported():  # the quick kernels' sums would overflow
            options.add_session_config_entry("session.x64quantprecision", "1")
        try:
            graph = _self_contained(graph)
            self.session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # neither library's errors have a base of their own
            raise RcnnError(f"the int8 trunk cannot be loaded: {error}") from error
        self.graph = nn.Buffer(torch.frombuffer(bytearray(graph), dtype=torch.uint8))

    def forward(self, crops: Tensor) -> Tensor:
        (maps,) = self.session.run(None, {"crops": crops.permute(0, 2, 3, 1).contiguous().cpu().numpy()})
        return torch.from_numpy(maps).permute(0, 3, 1, 2).to(crops.device)


class _ChannelsLast(nn.Module):
    """Both our crops and the runtime's int8 kernels have their channels last, so that neither transposes."""

    def __init__(self, trunk: nn.Module) -> None:
        super().__init__()
        self.trunk = trunk

    def forward(self, crops: Tensor) -> Tensor:
        return self.trunk(crops.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def quantised(trunk: nn.Module, crops: Tensor) -> Int8Trunk:
    """Quantise a trunk. Each activation gets the range that it has on these `[N, 3, S, S]` crops."""
    _require("onnx", "onnxruntime", "onnxscript")
    from onnxruntime.quantization import QuantType, quant_pre_process, quantize_static

    crops = crops.permute(0, 2, 3, 1).contiguous()
    batches = ({"crops": batch.numpy()} for batch in crops.split(_CALIBRATION_BATCH))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        exported, folded, result = (Path(folder, f"{name}.onnx") for name in ("exported", "folded", "result"))
        torch.onnx.export(
            _ChannelsLast(trunk).eval(),
            (crops[[0, -1]],),  # a batch of one would be taken for a constant
            exported,
            input_names=["crops"],
            dynamic_shapes=[{0: "batch"}],
            dynamo=True,
            external_data=False,
            verbose=False,
        )
        quant_pre_process(exported, folded, skip_symbolic_shape=True)
        quantize_static(
            folded,
            result,
            SimpleNamespace(get_next=lambda: next(batches, None)),
            per_channel=True,
            activation_type=QuantType.QUInt8,
        )
        int8 = Int8Trunk()
        int8.load_graph(result.read_bytes())
    return int8
