"""ONNX graphs: tracing a module into one, giving one 8-bit weights, and running one."""

import logging
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch
from google.protobuf.message import Message
from torch import Tensor, nn

OPSET = 23
"""This is the first version of ONNX that has attention as one operation."""
_LEAST_QUANTISED = 2**17  # smaller matrices take little time or room, and are mostly those that give the answers


class Input(NamedTuple):
    """An input of a graph has an example, and the axes along which it may have any length."""

    example: Tensor
    free_axes: tuple[int, ...] = ()


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter and the quantiser warn about their own workings, which a user can do nothing about."""
    logging.disable(logging.WARNING)
    root, placeholder = logging.getLogger(), logging.NullHandler()
    root.addHandler(placeholder)  # or their `logging.info` would set up the logging of the user's whole program
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        root.removeHandler(placeholder)
        logging.disable(logging.NOTSET)


def _messages(model: onnx.ModelProto) -> Iterator[Any]:
    """List every part of a model, at any depth."""
    pending: list[Any] = [model]
    while pending:
        yield (message := pending.pop())
        for field, value in message.ListFields():
            if field.message_type:
                pending += [value] if isinstance(value, Message) else value


def _is_transpose(node: Any) -> bool | None:
    return True if node.op_type == "Transpose" else None  # None leaves the choice to the library


def _count_axes_from_the_start(graph: Any) -> None:
    """ONNX Runtime before 1.32 overlooks a negative axis when it reduces an empty tensor, as of no detections."""
    from onnx_ir import node as new_node
    from onnx_ir.convenience import get_const_tensor

    for node in graph:
        if node.op_type.startswith("Reduce") and len(node.inputs) > 1 and node.inputs[1] is not None:
            shape, axes = node.inputs[0].shape, get_const_tensor(node.inputs[1])
            if shape and axes is not None:
                constant = new_node("Constant", [], {"value_ints": (axes.numpy().ravel() % len(shape)).tolist()})
                graph.insert_before(node, constant)
                node.replace_input_with(1, constant.outputs[0])


def trace(module: nn.Module, *inputs: Input) -> onnx.ModelProto:
    """Return the graph of what a module does with these inputs."""
    from onnxscript import optimizer

    examples, shapes = tuple(own.example.clone() for own in inputs), torch.export.ShapesCollection()
    for example, own in zip(examples, inputs, strict=True):
        shapes[example] = dict.fromkeys(own.free_axes, torch.export.Dim.DYNAMIC)
    with _quietly(), torch.no_grad():
        program = torch.export.export(module, examples, dynamic_shapes=shapes, strict=False)
        exported = torch.onnx.export(program, opset_version=OPSET, optimize=False, verbose=False)
        assert exported is not None
        # The quantiser must find weights, and not transposes of them. All other tidying is left to the runtime.
        optimizer.fold_constants(exported.model, onnx_shape_inference=True, should_fold=_is_transpose)
        _count_axes_from_the_start(exported.model.graph)
        optimizer.remove_unused_nodes(exported.model)
    model = exported.model_proto
    for message in _messages(model):
        if hasattr(message, "metadata_props"):  # the exporter's notes hold paths of the user's machine
            message.ClearField("metadata_props")
    return model


def with_int8_matrices(model: onnx.ModelProto) -> onnx.ModelProto:
    """Quantise the large matrix products. Each activation's range is found as the graph runs, so no data is needed.

    The weights keep to 7 bits, because with 8 the sums of an x86 CPU without VNNI can overflow.
    """
    from onnxruntime.quantization import quantize_dynamic

    large = {weight.name for weight in model.graph.initializer if np.prod(weight.dims) >= _LEAST_QUANTISED}
    small = [node.name for node in model.graph.node if large.isdisjoint(node.input)]
    small += [f"{name}_MatMul" for name in small]  # as the quantiser names a product that it takes out of a Gemm
    with tempfile.TemporaryDirectory() as folder, _quietly():
        result = Path(folder, "result.onnx")
        quantize_dynamic(model, result, ["MatMul"], per_channel=True, reduce_range=True, nodes_to_exclude=small)
        return onnx.load(result)


def with_int8_convolutions(model: onnx.ModelProto, batches: Iterable[np.ndarray]) -> onnx.ModelProto:
    """Quantise a convolutional network. Each activation gets the range that it has on these inputs."""
    from onnxruntime.quantization import QuantType, quant_pre_process, quantize_static

    pending = ({model.graph.input[0].name: batch} for batch in batches)
    reader = SimpleNamespace(get_next=lambda: next(pending, None))
    with tempfile.TemporaryDirectory() as folder, _quietly():
        folded, result = Path(folder, "folded.onnx"), Path(folder, "result.onnx")
        quant_pre_process(model, folded, skip_symbolic_shape=True)
        quantize_static(folded, result, reader, per_channel=True, activation_type=QuantType.QUInt8)
        return onnx.load(result)


def parse(graph: bytes) -> onnx.ModelProto:
    """Read a graph. One that names other files is refused, because the runtime would read them."""
    model = onnx.load_from_string(graph)
    for message in _messages(model):
        is_external = isinstance(message, onnx.TensorProto) and (message.external_data or message.data_location)
        if is_external or getattr(message, "op_type", "") == "EPContext":
            raise ValueError("it refers to data in another file")
    return model


def open_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    """Prepare a graph to run on the CPU, with as many threads as torch has."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.load_model_format", "ONNX")  # the format that was checked
    options.add_session_config_entry("session.force_spinning_stop", "1")  # torch needs the cores in between
    has_8_bit_weights = any(node.op_type == "QuantizeLinear" for node in _nodes(model))
    if has_8_bit_weights and not torch.cpu._is_vnni_supported():  # the quick kernels' sums would overflow
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return (message for message in _messages(model) if isinstance(message, onnx.NodeProto))
