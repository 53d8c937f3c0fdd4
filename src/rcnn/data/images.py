"""Any image, as upright 8-bit RGB."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, Union

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence

from rcnn.data.depth import decode_deep, is_deep, to_8_bits
from rcnn.errors import RcnnError
from rcnn.files import find_files

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Frame:
    """A frame of a video has its number, counted from 0, its seconds since the first frame, and `[H, W, 3]` pixels."""

    index: int
    time: float
    pixels: np.ndarray


ImageLike: TypeAlias = Union[str, os.PathLike[str], Image.Image, np.ndarray, "Tensor", Frame]

SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo"}
    | {".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
)
UNREAD_SUFFIXES = frozenset(
    {".heic", ".heif", ".hif", ".jxl", ".dcm", ".exr", ".psd", ".svs"}
    | {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"}
)
"""These images cannot be decoded. They are found all the same, so that they are named and not passed over."""
VIDEO_SUFFIXES = frozenset(
    {".3gp", ".asf", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4"}
    | {".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv"}
)
MAX_PIXELS = 250_000_000
MAX_IMAGE_BYTES = 1 << 30
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")

# Pillow's own limit is under that of 200-megapixel phones; `open_image` applies ours.
if Image.MAX_IMAGE_PIXELS:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, message=f".*limit of {MAX_PIXELS} ")


def find_images(folder: Path) -> list[Path]:
    return find_files(folder, SUFFIXES | UNREAD_SUFFIXES)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def _has_more_pages(tiff: Image.Image) -> bool:
    """Tell whether a TIFF has a later page that is not marked as a smaller copy of the first."""
    later = islice(ImageSequence.Iterator(tiff), 1, None)
    found = any(not page.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1 for page in later)
    tiff.seek(0)
    return found


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open a file lazily. Any failure to decode it, in the block too, names the file."""
    too_large = f"{path}: more than the limit of {MAX_PIXELS:,} pixels"
    try:
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise RcnnError(f"{path}: larger than the limit of {MAX_IMAGE_BYTES >> 30} GB")
        if path.suffix.lower() in UNREAD_SUFFIXES:
            raise RcnnError(f"{path}: {path.suffix[1:].upper()} images are not read; convert it to JPEG or PNG")
        if is_video(path):
            raise RcnnError(f"{path}: this is a video, not an image; rcnn.read_video gives its frames")
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise RcnnError(too_large)
            if image.format == "TIFF" and _has_more_pages(image):
                raise RcnnError(f"{path}: a TIFF of several pages is not read; save each page as a file of its own")
            yield image
    except RcnnError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise RcnnError(too_large) from error
    except (OSError, SyntaxError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RcnnError(f"{path}: not a readable image ({reason})") from error


def check_image(path: Path) -> tuple[tuple[int, int], bool]:
    """Decode a file as cheaply as it can be. Return its upright size, and whether EXIF swaps its sides."""
    with open_image(path) as image:
        width, height = image.size
        turned = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        swap = turned and image.format != "TIFF"  # Pillow gives a TIFF's size upright already
        if is_deep(image):
            decode_deep(image)
        else:
            image.draft(None, (1, 1))
            image.load()
    return ((height, width) if swap else (width, height)), turned


def load_image(source: ImageLike) -> np.ndarray:
    """Return a uint8 `[H, W, 3]` RGB array.

    Arrays are `[H, W]` or `[H, W, C]`, and tensors `[C, H, W]`, with 1, 3 or 4 channels. They hold
    uint8, uint16 (see `depth.to_8_bits`), or floats from 0 to 1.
    """
    if isinstance(source, str | os.PathLike):
        with open_image(Path(source)) as image:
            return _from_pil(image)
    if isinstance(source, Image.Image):
        return _from_pil(source)
    if isinstance(source, np.ndarray):
        return _from_array(source)
    if isinstance(source, Frame):
        return _from_array(source.pixels)
    if not hasattr(source, "movedim"):
        raise RcnnError(f"expected a path, PIL image, array or tensor, not {type(source).__name__}")
    tensor = source.detach().cpu()
    tensor = tensor.float() if tensor.is_floating_point() else tensor
    return _from_array((tensor.movedim(0, -1) if tensor.ndim == 3 else tensor).numpy())


def _from_pil(image: Image.Image) -> np.ndarray:
    if is_deep(image):
        image = decode_deep(image)
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode == "RGB":
        return _from_array(np.array(image))
    return _from_array(np.array(image.convert("RGBA" if image.has_transparency_data else "RGB")))


def _from_array(array: np.ndarray) -> np.ndarray:
    shape, array = array.shape, array[..., None] if array.ndim == 2 else array
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4) or not array.size:
        raise RcnnError(f"expected an [H, W, C] array or a [C, H, W] tensor with C of 1, 3 or 4; got {shape}")
    if array.dtype == np.uint16:
        array = to_8_bits(array)
    elif array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1.001:
        array = (array * 255).round().astype(np.uint8)
    elif array.dtype != np.uint8:
        raise RcnnError(
            "expected pixels of uint8, uint16, or floats from 0 to 1; "
            f"got {array.dtype} from {array.min()} to {array.max()}"
        )
    if array.shape[2] == 4:  # as a viewer shows it: on white
        on_white = Image.new("RGB", (shape[1], shape[0]), "white")
        overlay = Image.fromarray(array)
        on_white.paste(overlay, mask=overlay)
        return np.array(on_white)
    return np.require(array.repeat(3, axis=2) if array.shape[2] == 1 else array, requirements=["C", "W"])


def resize(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return `image` at (width, height), with no aliasing."""
    # Halving is OpenCV's fast case, and leaves a ratio that bilinear sampling handles.
    while image.shape[1] >= 2 * size[0] and image.shape[0] >= 2 * size[1]:
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2), interpolation=cv2.INTER_LINEAR)
    if (image.shape[1], image.shape[0]) == size:
        return image
    return cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)


def shrink(image: np.ndarray, longest_side: int) -> np.ndarray:
    """Return `image`, scaled down if a side is longer than `longest_side`."""
    height, width = image.shape[:2]
    scale = min(1, longest_side / max(height, width))
    return resize(image, (max(round(width * scale), 1), max(round(height * scale), 1)))
