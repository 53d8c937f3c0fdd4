"""Reading detector files of formats 1 and 2, which had one fixed set of stages."""

from typing import Any

from rcnn.tensors import Tensors


def _part(kind: str, **settings: Any) -> dict[str, Any]:
    return {"kind": kind, "settings": settings}


def to_format_3(old: dict[str, Any], tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    """Return the header and the tensors of the detector that finds the same objects."""
    encoding, rules, class_count = dict(old["encoding"]), dict(old["postprocess"]), len(old["classes"])
    regions, second_pass = encoding.pop("regions"), rules.pop("second_pass")
    encoding["mean"] = encoding["mean"] or "region"
    width, pool5_width = tensors["linear.score_weight"].shape[1], tensors["linear.box_weight"].shape[2]
    stages = [
        _part("encode", layer=old["layer"]),
        _part("softmax" if old["softmax"] else "svm", class_count=class_count, width=width),
        _part("regress", class_count=class_count, width=pool5_width),
    ]
    if second_pass:
        stages = [_part("two_passes", count=second_pass) | {"parts": stages}]
    stages += [_part("suppress", rules=rules), _part("calibrate", class_count=class_count)]
    header = {
        "classes": old["classes"],
        "category_ids": old["category_ids"],
        "images": {},
        "encoder": _part(regions, architecture=old["architecture"], encoding=encoding, int8=old.get("int8", False)),
        "proposer": _part(**old["search"]) if old["search"] else _part("given"),
        "stages": stages,
        "tiling": {"tiles": "off", "image_size": encoding["image_size"]},
    }

    inner, last = "stages.0.parts" if second_pass else "stages", f"stages.{len(stages) - 1}"
    names = {
        "linear.score_weight": f"{inner}.1.weight",
        "linear.score_bias": f"{inner}.1.bias",
        "linear.learned": f"{inner}.1.learned",
        "linear.box_weight": f"{inner}.2.weight",
        "linear.box_bias": f"{inner}.2.bias",
        "linear.slopes": f"{last}.slopes",
        "linear.offsets": f"{last}.offsets",
        "linear.thresholds": "min_scores",
    }
    return header, {names.get(name, f"encoder.{name}"): value for name, value in tensors.items()}
