"""Joining several ONNX graphs into one. A graph calls another, named NAME, by an operation `rcnn.NAME`."""

from collections.abc import Mapping, Sequence

import onnx
import onnx_ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor

from rcnn.model.graphs import OPSET

DOMAIN = "rcnn"
_IR_VERSION = 11


def call(name: str, inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """While a module is traced, call the graph of this name, whose one float result has this shape."""
    return torch.onnx.ops.symbolic(f"{DOMAIN}::{name}", inputs, dtype=torch.float32, shape=shape, version=1)


def from_text(graph: str) -> onnx.ModelProto:
    """Read a graph that is written in ONNX's own text syntax."""
    header = f'<ir_version: {_IR_VERSION}, opset_import: ["": {OPSET}, "{DOMAIN}": 1]>'
    return onnx.parser.parse_model(header + graph)


def _as_function(name: str, model: onnx.ModelProto) -> onnx.FunctionProto:
    if next(own.version for own in model.opset_import if not own.domain) != OPSET:
        model = onnx.version_converter.convert_version(model, OPSET)
    graph = model.graph
    weights = [onnx.helper.make_node("Constant", [], [weight.name], value=weight) for weight in graph.initializer]
    inputs, outputs = ([value.name for value in values] for values in (graph.input, graph.output))
    return onnx.helper.make_function(DOMAIN, name, inputs, outputs, [*weights, *graph.node], model.opset_import)


def link(main: onnx.ModelProto, called: Mapping[str, onnx.ModelProto]) -> onnx.ModelProto:
    """Return `main` with each call replaced by the graph that it calls, and with every weight stored once."""
    main.functions.extend(_as_function(name, model) for name, model in called.items())
    model = onnx_ir.from_proto(main)
    onnx_ir.passes.Sequential(
        passes.InlinePass(),
        passes.RemoveUnusedFunctionsPass(),
        passes.LiftConstantsToInitializersPass(size_limit=0),
        passes.NameFixPass(),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateHashedInitializersPass(size_limit=2**62),
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
    )(model)
    return onnx_ir.to_proto(model)
