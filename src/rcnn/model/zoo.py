"""Building backbones from torchvision and timm, with published, local or random weights."""

import sys
from collections.abc import Callable
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rcnn.errors import RcnnError
from rcnn.model.backbone import Architecture, Backbone, Head, flatten
from rcnn.tensors import content

PUBLISHED, RANDOM = "published", "random"


class TimmTrunk(nn.Module):
    """This trunk stacks some of a timm model's feature maps at the resolution of the first."""

    def __init__(self, model: Any, stages: tuple[int, ...]) -> None:
        super().__init__()
        self.model, self.stages = model, list(stages)
        self.has_stages = hasattr(model, "forward_intermediates")
        if self.has_stages and min(stages) >= 0:  # pruning would change what a negative index means
            model.prune_intermediate_layers(self.stages)

    def maps(self, images: Tensor) -> list[Tensor]:
        if not self.has_stages:
            return [self.model.forward_features(images)]
        return self.model.forward_intermediates(
            images, indices=self.stages, norm=True, stop_early=True, intermediates_only=True
        )

    def forward(self, images: Tensor) -> Tensor:
        maps = self.maps(images)
        size = maps[0].shape[2:]
        return torch.cat([m if m.shape[2:] == size else F.interpolate(m, size, mode="bilinear") for m in maps], dim=1)


def _published_head(fc6: Any, fc7: Any, grid: int, dropout: float) -> Head:
    """Make a head of published layers, linear or convolutional, with fc6's inputs in the order of `flatten`."""
    width = len(fc6.weight)
    layers = []
    for source, weight in (
        (fc6, flatten(fc6.weight.view(width, -1, grid, grid))),
        (fc7, fc7.weight.flatten(1)),
    ):
        layer = nn.Linear(weight.shape[1], width, device="meta")
        layer.weight, layer.bias = nn.Parameter(weight.detach().contiguous()), source.bias
        layers.append(layer)
    return Head(layers[0], layers[1], dropout)


def _read_state(path: str) -> dict[str, Tensor]:
    if path.endswith(".safetensors"):
        return safetensors.torch.load_file(path)
    return torch.load(path, map_location="cpu", weights_only=True)


def _alexnet(architecture: Architecture, weights: str) -> Backbone:
    published = torchvision.models.AlexNet_Weights.IMAGENET1K_V1
    model = torchvision.models.alexnet(weights=published if weights == PUBLISHED else None)
    if weights not in (PUBLISHED, RANDOM):
        model.load_state_dict(_read_state(weights))
    head = _published_head(model.classifier[1], model.classifier[4], 6, architecture.dropout)
    preprocessing = published.transforms()
    return Backbone(
        architecture,
        model.features,
        head,
        grid=6,
        mean=preprocessing.mean,
        std=preprocessing.std,
        head_is_pretrained=weights != RANDOM,
    )


def _import_timm() -> Any:
    """Import timm, which is slow, and keep it from importing wandb, which it wants for its own scripts."""
    hides_wandb = sys.modules.setdefault("wandb", None) is None  # type: ignore[arg-type]
    try:
        return import_module("timm")
    finally:
        if hides_wandb:
            del sys.modules["wandb"]


def _timm(architecture: Architecture, weights: str) -> Backbone:
    timm, name = _import_timm(), architecture.name
    if not timm.is_model(name):
        similar = ", ".join(get_close_matches(name, timm.list_models(), 8)) or "see timm.list_models()"
        raise RcnnError(f"there is no backbone {name!r}; choose alexnet or a timm model ({similar})")
    options: dict[str, Any] = {"pretrained": weights != RANDOM, "num_classes": 0}
    if weights not in (PUBLISHED, RANDOM):
        options["pretrained_cfg_overlay"] = {"file": weights, "custom_load": False}
    try:
        model: Any = timm.create_model(name, dynamic_img_size=True, **options)
        takes_any_size = True
    except TypeError:  # only transformers have that option
        model, takes_any_size = timm.create_model(name, **options), False
    preprocessing = {key: model.pretrained_cfg[key] for key in ("mean", "std")}

    if isinstance(model, timm.models.vgg.VGG):
        head = _published_head(model.pre_logits.fc1, model.pre_logits.fc2, 7, architecture.dropout)
        return Backbone(
            architecture, model.features, head, grid=7, head_is_pretrained=weights != RANDOM, **preprocessing
        )

    first = architecture.stages[0]
    extra_stages = [stage for stage in architecture.extra_stages if stage < first or first < 0]
    trunk = TimmTrunk(model, (*extra_stages, *architecture.stages)).eval()
    patch_size = getattr(getattr(model, "patch_embed", None), "patch_size", (1,))[0]
    crop_side = max(round(architecture.crop_size / patch_size), 1) * patch_size
    side = patch_size if takes_any_size and patch_size > 1 else crop_side  # one patch is enough to count the channels
    with torch.no_grad():
        widths = [own.shape[1] for own in trunk.maps(torch.zeros(1, 3, side, side))]
    extra_channels = sum(widths[:-1][: len(extra_stages)])
    channels = sum(widths) - extra_channels
    grid, width, neck_width = architecture.grid, architecture.head_width, architecture.neck_width
    head = Head(nn.Linear((neck_width or channels) * grid**2, width), nn.Linear(width, width), architecture.dropout)
    neck = nn.Linear(channels, neck_width, bias=False) if neck_width else None
    return Backbone(
        architecture,
        trunk,
        head,
        grid=grid,
        head_is_pretrained=False,
        patch_size=patch_size,
        neck=neck,
        extra_channels=extra_channels,
        **preprocessing,
    )


BUILDERS: dict[str, Callable[[Architecture, str], Backbone]] = {"alexnet": _alexnet}
"""These backbones are built by name. Every other name is timm's."""


def _is_pretrained_here(weights: str) -> bool:
    if not weights.endswith(".safetensors"):
        return False
    with safetensors.safe_open(weights, "pt") as stored:
        return "head.fc6.weight" in stored.keys()  # noqa: SIM118


def build_backbone(architecture: Architecture, weights: str = PUBLISHED) -> Backbone:
    """`weights` is "published", "random", or a file: the library's state dict, or `rcnn pretrain`'s result."""
    name = architecture.name
    if weights not in (PUBLISHED, RANDOM) and not Path(weights).is_file():
        raise RcnnError(f"backbone.weights={weights} is not a file; give one, or {PUBLISHED} or {RANDOM}")
    build = BUILDERS.get(name, _timm)
    try:
        if _is_pretrained_here(weights):
            backbone = build(architecture, RANDOM)
            backbone.load_state_dict(content(_read_state(weights)))
            backbone.head_is_pretrained = True
        else:
            backbone = build(architecture, weights)
    except RcnnError:
        raise
    except Exception as error:  # hubs, unpicklers and models each raise their own kinds
        reason = " ".join(str(error).split())[:300]
        advice = ""
        if weights == PUBLISHED:
            advice = " With no network, copy its weights here and set backbone.weights=FILE."
        raise RcnnError(f"cannot build {name} with {weights} weights: {reason}.{advice}") from error
    return backbone.to(memory_format=torch.channels_last).eval()


class _ZerosForRandom(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").endswith(("uniform_", "normal_", "erfinv_")):
            return (args[0] if args else kwargs["tensor"]).detach().zero_()
        return func(*args, **(kwargs or {}))


def blank_backbone(architecture: Architecture) -> Backbone:
    """Build a backbone to load weights into. Drawing random ones first would take longer than all the rest."""
    with torch.random.fork_rng(devices=[]), _ZerosForRandom():
        return build_backbone(architecture, RANDOM)
