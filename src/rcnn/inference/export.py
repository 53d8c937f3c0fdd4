"""A detector as one ONNX graph, from pixels to final detections.

Torch cannot trace a loop whose length depends on the image. So each step is traced from the detector's own code, and a
few lines of ONNX call the steps in order:

    plan      the image's size          →  a row for each pass
    cut       the image, a row          →  that pass's tile, and the tile at the working size
    detect    those two, thresholds     →  detections. It calls `trunk`, or with crops `crop_batches`
    join      detections so far, more   →  all of them
"""

import json
from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from rcnn.boxes import Size, clip, exact, size_of
from rcnn.errors import RcnnError
from rcnn.inference.linking import call, from_text, link
from rcnn.inference.onnx_detector import FORMAT, MIN_SCORES, PLAN, Metadata
from rcnn.model.catalogue import describe, stored_proposer
from rcnn.model.detector import Detector
from rcnn.model.encoder import CropEncoder, Encoder
from rcnn.model.graphs import Input, parse, trace, with_int8_matrices
from rcnn.model.int8 import Int8Trunk, trace_trunk
from rcnn.model.mask_head import MASK_SIDE, MaskHead
from rcnn.model.passes import Pass, join, proposals_in
from rcnn.model.tiling import Tiling
from rcnn.regions import Regions

Graphs = dict[str, onnx.ModelProto]

_PIXELS_PER_BATCH = 400_000
# The examples' lengths all differ, or the tracer might take two of them to be the same.
_IMAGE = Input(torch.zeros(301, 403, 3, dtype=torch.uint8), free_axes=(0, 1))
_PROPOSALS = Input(torch.tensor([[1.0, 2, 30, 40]]).repeat(4999, 1), free_axes=(0,))
_ROW = Input(Pass((3, 5, 300, 200), 257).as_row())


class _Step(nn.Module):
    """The tracer takes only modules, and finds weights only in their children."""

    def __init__(self, function: Callable[..., Any], *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


class _CalledTrunk(nn.Module):
    """This stands in for the trunk, which is a graph of its own. Each side of its map is linear in the image's."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        example, free_axes = encoder.trunk_input()
        images = example[:1].permute(0, 3, 1, 2)
        self.channels, rows, _ = encoder.backbone.trunk(images).shape[1:]
        self.stride = images.shape[2]
        if 1 in free_axes:
            self.stride //= encoder.backbone.trunk(images.repeat(1, 1, 2, 1)).shape[2] - rows
        self.offset = rows - images.shape[2] // self.stride

    def forward(self, images: Tensor) -> Tensor:
        rows, columns = (side // self.stride + self.offset for side in images.shape[2:])
        shape = images.shape[0], rows, columns, self.channels
        return call("trunk", [images.permute(0, 2, 3, 1)], shape).permute(0, 3, 1, 2)


def _trunk_graph(encoder: Encoder, *, int8: bool) -> onnx.ModelProto:
    trunk = encoder.backbone.trunk
    if encoder.exact_trunk is not None and not int8:
        return trace_trunk(encoder.exact_trunk, encoder.trunk_input())
    assert isinstance(trunk, Int8Trunk), "quantise the detector first"
    return parse(trunk.graph)


def _crop_graphs(encoder: CropEncoder, *, int8: bool) -> Graphs:
    """Trace the encoding of a batch of crops, and make the encoder loop over such batches, to bound the memory."""
    batch_size, width = max(_PIXELS_PER_BATCH // encoder.crop_size**2, 2), encoder.backbone.width("pool5")

    def encode(planes: Tensor, size: Tensor, boxes: Tensor) -> Tensor:
        return encoder.pool5(encoder.sample(planes.permute(1, 2, 0), encoder.encoding.warp(boxes, size)))

    def pool5_of(source: Tensor, boxes: Tensor, image_size: Size) -> Tensor:
        count = boxes.shape[0]
        batch_count = count // batch_size + 1
        padded = torch.cat([boxes, boxes.new_tensor([[0, 0, 1, 1]]).repeat(batch_size, 1)])
        rows = torch.arange(batch_count)[:, None] * batch_size + torch.arange(batch_size)
        inputs = [source.permute(2, 0, 1).float(), torch.tensor(image_size), padded[rows]]
        return call("crop_batches", inputs, (batch_count, batch_size, width)).flatten(0, 1)[torch.arange(count)]

    planes, size = Input(torch.zeros(3, 301, 403), free_axes=(1, 2)), Input(torch.tensor([403, 301]))
    batch = trace(_Step(encode, encoder), planes, size, Input(_PROPOSALS.example[:batch_size]))
    encoder.pool5_of = pool5_of  # type: ignore[method-assign]
    batches = """
        crop_batches (planes, size, batches) => (pool5) {
            pool5 = Scan <num_scan_inputs = 1, body = batch (boxes) => (own) {
                own = rcnn.crop_batch(planes, size, boxes)
            }> (batches)
        }"""
    return {"crop_batch": with_int8_matrices(batch) if int8 else batch, "crop_batches": from_text(batches)}


def _cut_graph(encoder: Encoder) -> onnx.ModelProto:
    def cut(image: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        x1, y1, x2, y2 = row[:4].long().tolist()
        for start, end, length in ((x1, x2, image.shape[1]), (y1, y2, image.shape[0])):
            torch._check(start >= 0)  # an exporter cannot know these
            torch._check(start < end)
            torch._check(end <= length)
        tile = Pass((x1, y1, x2, y2), working_side=0).cut(image)
        return tile, encoder.scaled(tile, row[4])

    return trace(_Step(cut), _IMAGE, _ROW)


def _select_graph() -> onnx.ModelProto:
    def select(image: Tensor, row: Tensor, proposals: Tensor) -> Tensor:
        return proposals_in(row, Regions(clip(proposals, size_of(image)))).boxes

    return trace(_Step(select), _IMAGE, _ROW, _PROPOSALS)


def _detect_graph(detector: Detector, fields: dict[str, Tensor]) -> onnx.ModelProto:
    def detect(tile: Tensor, pixels: Tensor, min_scores: Tensor, *boxes: Tensor) -> list[Tensor]:
        proposals = Regions(*boxes) if boxes else None
        (maps,) = detector.encoder.maps_of([tile], [pixels])
        found = detector.forward(tile, proposals, min_score=min_scores, maps=maps)
        kept = found[detector.passes_threshold(found, min_scores)]
        return [kept.fields[name] for name in fields]

    pixels = Input(detector.encoder.scaled(_IMAGE.example, torch.tensor(640)), free_axes=(0, 1))
    proposals = [_PROPOSALS] if takes_proposals(detector) else []
    return trace(_Step(detect, detector), _IMAGE, pixels, Input(detector.min_scores), *proposals)


def _join_graph(fields: dict[str, Tensor]) -> onnx.ModelProto:
    def join_pass(image: Tensor, plan: Tensor, row: Tensor, *tensors: Tensor) -> list[Tensor]:
        earlier, found = (Regions(**dict(zip(fields, own, strict=True))) for own in _halves(tensors))
        joined = join(earlier, row, found, exact(size_of(image))).best_first()
        # An image's only pass has no seams and no repeats, and is left as it is.
        is_only = torch.tensor(plan.shape[0]) == 1
        result = Regions.cat([found[is_only.expand_as(found.scores)], joined[~is_only.expand_as(joined.scores)]])
        return list(result.fields.values())

    examples = (empty.new_zeros(count, *empty.shape[1:]) for count in (11, 13) for empty in fields.values())
    rows = [Input(example, free_axes=(0,)) for example in examples]
    return trace(_Step(join_pass), _IMAGE, Input(_ROW.example.repeat(5, 1), free_axes=(0,)), _ROW, *rows)


def _halves(items: tuple[Tensor, ...]) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    return items[: len(items) // 2], items[len(items) // 2 :]


def _main_graph(fields: dict[str, Tensor], *, has_proposals: bool, has_tiles: bool) -> onnx.ModelProto:
    def names(prefix: str = "") -> str:
        return ", ".join(prefix + name for name in fields)

    def declared(prefix: str, count: str) -> str:
        kinds = {torch.float32: "float", torch.int64: "int64"}
        shapes = {name: ", ".join(map(str, [count, *own.shape[1:]])) for name, own in fields.items()}
        return ", ".join(f"{kinds[own.dtype]}[{shapes[name]}] {prefix}{name}" for name, own in fields.items())

    def one_pass(results: str) -> str:
        return f"""
            row = Gather({PLAN}, index)
            tile, pixels = rcnn.cut(image, row)
            {"inside = rcnn.select(image, row, proposals)" if has_proposals else ""}
            {results} = rcnn.detect(tile, pixels, {MIN_SCORES} {", inside" if has_proposals else ""})"""

    passes = "index = Constant <value = int64 {0}> ()" + one_pass(names())
    if has_tiles:
        passes = f"""
            lengths = Shape <end = 1> ({PLAN})
            count = Squeeze(lengths)
            {names()} = Loop <body = each_pass (int64 index, bool going, {declared("earlier_", "?")})
                                            => (bool still_going, {declared("joined_", "?")}) {{
                still_going = Identity(going)
                {one_pass(names("found_"))}
                {names("joined_")} = rcnn.join(image, {PLAN}, row, {names("earlier_")}, {names("found_")})
            }}> (count, "", {names("no_")})"""
    inputs = "uint8[height, width, 3] image" + (", float[proposal_count, 4] proposals" if has_proposals else "")
    inputs += f", float[classes] {MIN_SCORES}" + (f", {declared('no_', '0')}" if has_tiles else "")
    return from_text(f"rcnn ({inputs}) => ({declared('', 'objects')}) {{ {PLAN} = rcnn.plan(image) {passes} }}")


def takes_proposals(detector: Detector) -> bool:
    """A search is no network, and so cannot be part of a graph."""
    return not detector.proposer.reads_maps


def graph_tiling(detector: Detector) -> Tiling:
    """Return the tiling that is inside the detector's graph. It never asks whether an image is a mosaic."""
    tiling = detector.tiling
    return replace(tiling, large_side=None) if tiling.has_tiles else replace(tiling, tiles="off")


@torch.no_grad()
def export(detector: Detector, *, int8: bool) -> onnx.ModelProto:
    """Return the graph of a detector that is on the CPU. For `int8`, its trunk must have been quantised."""
    fields = {"boxes": torch.zeros(0, 4), "scores": torch.zeros(0), "labels": torch.zeros(0, dtype=torch.long)}
    if detector.has_masks:
        if not isinstance(detector.stages[-1], MaskHead):
            raise RcnnError("masks=regions needs the segments of a search, which a graph cannot make; use masks=head")
        fields["masks"] = torch.zeros(0, MASK_SIDE, MASK_SIDE)
    tiling, graphs = graph_tiling(detector), {"trunk": _trunk_graph(detector.encoder, int8=int8)}

    traced = deepcopy(detector)  # whose encoder is about to be changed
    encoder = traced.encoder
    encoder.use_float32()
    encoder.backbone.trunk = _CalledTrunk(encoder)
    if isinstance(encoder, CropEncoder):
        graphs |= _crop_graphs(encoder, int8=int8)
    graphs["plan"] = trace(_Step(lambda image: tiling.plan(exact(size_of(image)))), _IMAGE)
    graphs["cut"] = _cut_graph(encoder)
    graphs["detect"] = _detect_graph(traced, fields)
    if int8:
        graphs["detect"] = with_int8_matrices(graphs["detect"])
    if takes_proposals(detector):
        graphs["select"] = _select_graph()
    if tiling.has_tiles:
        graphs["join"] = _join_graph(fields)

    model = link(_main_graph(fields, has_proposals=takes_proposals(detector), has_tiles=tiling.has_tiles), graphs)
    _finish(model, detector, fields)
    return model


def _finish(model: onnx.ModelProto, detector: Detector, fields: dict[str, Tensor]) -> None:
    """Turn the thresholds, and the empty results that a loop starts from, into constants. Then add the metadata."""
    constants = {MIN_SCORES: detector.min_scores} | {f"no_{name}": empty for name, empty in fields.items()}
    for value in [value for value in model.graph.input if value.name in constants]:
        model.graph.input.remove(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(constants[value.name].numpy(), value.name))
    search = describe(stored_proposer(detector.proposer)) if takes_proposals(detector) else None
    about = detector.classes, detector.category_ids, detector.images, detector.tiling
    metadata = Metadata(FORMAT, *about, search, detector.stored_paste_threshold())
    entries = {"classes": detector.classes, "rcnn": asdict(metadata)}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in entries.items()})
