"""Detections drawn on their image."""

import base64
import colorsys
import io
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rcnn.data.images import resize
from rcnn.files import write_bytes
from rcnn.masks import MaskedDetections
from rcnn.regions import Detections

_MIN_SIDE = 640  # smaller images are enlarged, so that captions do not hide them
_MASK_OPACITY = np.uint8(130)  # of 255


def class_colour(label: int) -> tuple[int, ...]:
    hue = (0.12 + label * 0.618) % 1  # golden-ratio steps keep neighbouring labels apart
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.5, 1))


@cache
def font(size: int) -> ImageFont.FreeTypeFont:
    import matplotlib  # for its DejaVu, which has the accents that Pillow's own font lacks

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)


def caption(canvas: ImageDraw.ImageDraw, text: str, x: float, y: float, size: int, colour: tuple[int, ...]) -> None:
    """Draw black text on a coloured tab above (x, y), moved as needed to stay in the picture."""
    width, height = canvas.textlength(text, font(size)) + 4, size + 4
    x, y = max(min(x, canvas.im.size[0] - width), 0), max(y - height, 0)
    canvas.rectangle((x, y, x + width, y + height), colour)
    canvas.text((x + 2, y + 1), text, "black", font(size))


def _tint_masks(picture: Image.Image, detections: MaskedDetections, scale: float) -> None:
    for patch, label in zip(detections.patches(), detections["labels"].tolist(), strict=True):
        x1, y1, x2, y2 = (round(scale * side) for side in patch.box)
        if x2 > x1 and y2 > y1:
            opacity = Image.fromarray(patch.pixels * _MASK_OPACITY).resize((x2 - x1, y2 - y1))
            picture.paste(class_colour(label), (x1, y1, x2, y2), opacity)


def draw(
    image: np.ndarray,
    detections: Detections,
    classes: Sequence[str],
    *,
    truth: np.ndarray | None = None,
    longest_side: int | None = None,
) -> Image.Image:
    """Draw each detection with its class, its probability and any mask, over any `truth` boxes in thin white."""
    height, width = image.shape[:2]
    side = longest_side or max(height, width, _MIN_SIDE)
    scale = side / max(height, width)
    picture = Image.fromarray(resize(image, (max(round(width * scale), 1), max(round(height * scale), 1))))
    if "masks" in detections:
        _tint_masks(picture, cast(MaskedDetections, detections), scale)
    canvas = ImageDraw.Draw(picture)
    for box in [] if truth is None else (truth * scale).tolist():
        canvas.rectangle(box, outline="white")
    columns = (
        (detections["boxes"] * scale).tolist(),
        detections["scores"].tolist(),
        detections["labels"].tolist(),
    )
    weakest_first = list(zip(*columns, strict=True))[::-1]
    for box, _, label in weakest_first:
        canvas.rectangle(box, outline=class_colour(label), width=max(side // 300, 2))
    for box, score, label in weakest_first:
        text = f"{' '.join(classes[label].split())} {score:.2f}"
        caption(canvas, text, box[0], box[1], max(side // 55, 12), class_colour(label))
    return picture


def jpeg(picture: Image.Image) -> bytes:
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=88)
    return content.getvalue()


def jpeg_url(picture: Image.Image) -> str:
    """Return a picture as a URL that holds it, for a page that opens offline."""
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg(picture)).decode()}"


def save(picture: Image.Image, path: Path) -> None:
    write_bytes(path, jpeg(picture))
