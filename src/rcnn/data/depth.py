"""Images of more than 8 bits a channel. Cameras put 10, 12 or 14 bits in a 16-bit file, and seldom say so."""

import cv2
import numpy as np
from PIL import ExifTags, Image

_SATURATED = 65535


def _spare_bits(values: np.ndarray) -> int:
    """Count the low bits that 8-bit pixels have no room for."""
    values = values[values != _SATURATED]  # dead pixels and overlays are set to this, whatever the depth
    if not (values % 257).any():  # 8 bits, stretched over 16
        return 8
    depth = max(int(values.max()).bit_length(), 8)
    # A dark frame looks shallower than it is. Low bits that are never set show that it was shifted up.
    used = int(np.bitwise_or.reduce(values))
    never_set = max(bits for bits in range(0, 9, 2) if used % (1 << bits) == 0)
    return max(depth + depth % 2 - 8, never_set)


def to_8_bits(pixels: np.ndarray, stated_depth: int | None = None) -> np.ndarray:
    """Keep the top 8 bits of `[H, W, C]` unsigned integers. A fourth channel is opacity, and has its own depth.

    Unless it is stated, the depth is the least of 8, 10, 12, 14, 16… bits that holds the brightest pixel.
    So 4000 becomes 250 in an image whose brightest pixel is 4095, and 15 in one that reaches 60,000.
    """
    if pixels.shape[2] == 4:
        return np.dstack([to_8_bits(pixels[..., :3], stated_depth), to_8_bits(pixels[..., 3:])])
    spare = stated_depth - 8 if stated_depth else _spare_bits(pixels)
    return (pixels >> spare).clip(max=255).astype(np.uint8)


def _is_deep_colour(image: Image.Image) -> bool:
    """Tell a 16-bit colour file that is yet to be decoded, of which Pillow would keep only the high bytes."""
    is_colour = image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA")
    return is_colour and any(";16" in str(tile.args) for tile in getattr(image, "tile", []))


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F")) or _is_deep_colour(image)


def _stated_depth(image: Image.Image) -> int | None:
    tags = getattr(image, "tag_v2", {})
    bits = int(np.max(tags.get(ExifTags.Base.BitsPerSample, 0)))
    largest = int(np.max(tags.get(ExifTags.Base.MaxSampleValue, 0)))
    return next((depth for depth in (10, 12, 14) if depth == bits or largest == 2**depth - 1), None)


def _decode_colour(image: Image.Image) -> np.ndarray:
    stream = image.fp  # type: ignore[attr-defined]
    stream.seek(0)
    pixels = cv2.imdecode(np.frombuffer(stream.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise OSError("its 16-bit pixels cannot be decoded")
    return cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGBA if pixels.shape[2] == 4 else cv2.COLOR_BGR2RGB)


def _as_counts(pixels: np.ndarray) -> np.ndarray:
    """Make signed or floating-point pixels unsigned. Floats up to 1 are fractions of white."""
    if pixels.dtype.kind == "u":
        return pixels
    low, high = float(pixels.min()), float(pixels.max())
    if not (-high / 8 <= low and high < 2**32):  # noise may dip below 0; a signed scale, such as CT's, has no black
        raise ValueError(f"its pixels run from {low:g} to {high:g}; scale them to 0–255 and save it again")
    if pixels.dtype.kind == "f" and high <= 1.001:
        return (pixels.clip(0, 1) * 255).round().astype(np.uint32) * 257
    return pixels.clip(min=0).round().astype(np.uint32)


def decode_deep(image: Image.Image) -> Image.Image:
    """Give the 8-bit twin of an image that `is_deep`, with any EXIF orientation that is still to be applied."""
    stated_depth = _stated_depth(image)
    pixels = _decode_colour(image) if _is_deep_colour(image) else _as_counts(np.asarray(image))[..., None]
    pixels = to_8_bits(pixels, stated_depth)
    twin = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if image.format != "TIFF":  # both decoders turn a TIFF upright themselves
        twin.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return twin
