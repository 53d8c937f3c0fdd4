"""A trunk with 8-bit weights and activations, exported from the torch one and run by ONNX Runtime."""

import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from rcnn.errors import RcnnError

_CALIBRATION_BATCH = 16


def _require(*packages: str) -> None:
    if not all(map(find_spec, packages)):
        raise RcnnError(f"int8 needs the extra of that name: pip install {' '.join(packages)}")


class Int8Trunk(nn.Module):
    """`graph` is the bytes of an ONNX model whose input and output have their channels last."""

    def __init__(self, graph: Tensor) -> None:
        super().__init__()
        _require("onnxruntime")
        import onnxruntime

        self.register_buffer("graph", graph)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores in between
        if not torch.cpu._is_vnni_supported():  # the quick kernels' sums would overflow
            options.add_session_config_entry("session.x64quantprecision", "1")
        try:
            self.session = onnxruntime.InferenceSession(graph.numpy().tobytes(), options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors have no base of their own
            raise RcnnError(f"ONNX Runtime cannot load the int8 trunk: {error}") from error

    def forward(self, crops: Tensor) -> Tensor:
        (maps,) = self.session.run(None, {"crops": crops.permute(0, 2, 3, 1).contiguous().cpu().numpy()})
        return torch.from_numpy(maps).permute(0, 3, 1, 2).to(crops.device)


class _ChannelsLast(nn.Module):
    """The layout of both our crops and the runtime's int8 kernels, so that neither transposes."""

    def __init__(self, trunk: nn.Module) -> None:
        super().__init__()
        self.trunk = trunk

    def forward(self, crops: Tensor) -> Tensor:
        return self.trunk(crops.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def quantised(trunk: nn.Module, crops: Tensor) -> Int8Trunk:
    """Each activation's range is the one that it has on these `[N, 3, S, S]` crops."""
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
        return Int8Trunk(torch.frombuffer(bytearray(result.read_bytes()), dtype=torch.uint8))
