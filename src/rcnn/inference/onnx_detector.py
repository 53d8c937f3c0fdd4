"""An exported graph, used like any other detector."""

import os
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from rcnn.boxes import size_of
from rcnn.errors import RcnnError
from rcnn.model.catalogue import rebuild
from rcnn.model.graphs import open_session, parse
from rcnn.model.interface import BaseDetector
from rcnn.model.passes import Pass
from rcnn.model.storage import StoredPart
from rcnn.model.tiling import Tiling
from rcnn.parts import Maps
from rcnn.proposals.base import Proposer
from rcnn.regions import Regions

FORMAT = 1
PLAN, MIN_SCORES = "plan", "min_scores"
"""These name the graph's own passes and thresholds."""

_UNSURE = 0.1  # telling a mosaic from a photo also takes the detections below the thresholds, down to this


@dataclass
class Metadata:
    """The graph's metadata has this as JSON under the key "rcnn". `search` finds the proposals, if it takes any."""

    format: int
    classes: list[str]
    category_ids: list[int | str]
    images: dict[str, list[str]]
    tiling: Tiling
    search: StoredPart | None
    paste_threshold: float | None


class OnnxDetector(BaseDetector):
    """This runs a file from `rcnn export` for one pass at a time, so that thresholds and tiles can still be chosen."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not Path(path).is_file():
            raise RcnnError(f"there is no detector file at {path}")
        try:
            model = parse(Path(path).read_bytes())
            stored = {entry.key: entry.value for entry in model.metadata_props}["rcnn"]
            metadata = TypeAdapter(Metadata).validate_json(stored)
            if metadata.format > FORMAT:
                raise RcnnError(f"{path} was exported by a newer rcnn; upgrade this one")
            proposer = rebuild(metadata.search, Proposer) if metadata.search else Proposer()
            min_scores = _make_inputs(model)
            session = open_session(model)
        except RcnnError:
            raise
        except Exception as error:  # neither library's errors have a base of their own
            reason = " ".join(str(error).split())[:200]
            raise RcnnError(f"{path} is damaged, or is not from `rcnn export` ({reason})") from error
        super().__init__(proposer, metadata.classes, metadata.category_ids, metadata.images, metadata.tiling)
        self.metadata, self.session, self.min_scores = metadata, session, nn.Buffer(min_scores)

    def forward(
        self,
        image: Tensor,
        proposals: Regions | None = None,
        working_side: int | None = None,
        min_score: float | Tensor | None = None,
        maps: Maps | None = None,
    ) -> Regions:
        whole = Pass((0, 0, *size_of(image)), working_side or self.tiling.image_size)
        thresholds = self.class_thresholds(min_score).clamp(max=_UNSURE)
        inputs = {"image": image.contiguous(), PLAN: whole.as_row()[None], MIN_SCORES: thresholds}
        if self.metadata.search:
            inputs["proposals"] = (self.proposer(image, {}) if proposals is None else proposals).boxes
        elif proposals is not None:
            raise RcnnError("this graph makes its own proposals, and takes no others")
        results = self.session.run(None, {name: value.numpy() for name, value in inputs.items()})
        names = (output.name for output in self.session.get_outputs())
        return Regions(**dict(zip(names, map(torch.from_numpy, results), strict=True)))

    def stored_paste_threshold(self) -> float | None:
        return self.metadata.paste_threshold


def _make_inputs(model: onnx.ModelProto) -> Tensor:
    """Turn a graph's plan and thresholds into inputs, and return the thresholds that it had."""
    graph, declare = model.graph, onnx.helper.make_tensor_value_info
    (planner,) = (node for node in graph.node if PLAN in node.output)
    (stored,) = (weight for weight in graph.initializer if weight.name == MIN_SCORES)
    min_scores = torch.tensor(onnx.numpy_helper.to_array(stored))
    graph.node.remove(planner)
    graph.initializer.remove(stored)
    graph.input.append(declare(PLAN, onnx.TensorProto.DOUBLE, [1, 6]))
    graph.input.append(declare(MIN_SCORES, onnx.TensorProto.FLOAT, min_scores.shape))
    return min_scores
