import struct
import zlib

import numpy as np
import pytest
import torch
from helpers import save_image, write
from PIL import Image

from rcnn import RcnnError
from rcnn.data.images import check_image, load_image

RGB = np.random.default_rng(0).integers(0, 4, (20, 30, 3), np.uint8) * 85
GREY = RGB[..., 0]


@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        ("a.png", Image.fromarray(RGB).convert("RGBA"), {}),
        ("a.png", Image.fromarray(RGB).quantize(256), {}),
        ("a.tiff", Image.fromarray(RGB).convert("CMYK"), {}),
        ("a.webp", Image.fromarray(RGB), {"lossless": True}),
        ("猫 é.BMP", Image.fromarray(RGB), {}),
        ("a.JPG", Image.fromarray(RGB), {"format": "PNG"}),
    ],
)
def test_colour_files_equal_their_rgb_twin(tmp_path, name, image, options):
    image.save(tmp_path / name, **options)
    assert np.array_equal(load_image(tmp_path / name), RGB)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("pixels", [GREY, GREY.astype(np.uint16) * 257])
def test_grey_files_equal_their_rgb_twin(tmp_path, pixels, suffix):
    Image.fromarray(pixels).save(tmp_path / f"a{suffix}")
    assert np.array_equal(load_image(tmp_path / f"a{suffix}"), np.dstack([GREY] * 3))


def test_a_jpeg_named_png_and_a_cmyk_jpeg(tmp_path):
    Image.new("RGB", (16, 16), (200, 30, 90)).convert("CMYK").save(tmp_path / "a.png", "JPEG", quality=100)
    np.testing.assert_allclose(load_image(tmp_path / "a.png")[8, 8], (200, 30, 90), atol=2)


def test_transparent_pixels_are_white():
    assert (load_image(np.zeros((2, 2, 4), np.uint8)) == 255).all()


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_orientation_is_applied(tmp_path, suffix, orientation, turns):
    exif, path = Image.Exif(), tmp_path / f"a{suffix}"
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(RGB, turns)).save(path, exif=exif, lossless=True)
    assert np.array_equal(load_image(path), RGB) and np.array_equal(load_image(Image.open(path)), RGB)
    assert check_image(path)[0] == (30, 20)


def test_arrays_and_tensors():
    tensor = torch.from_numpy(RGB).permute(2, 0, 1)
    for image in (tensor, tensor / 255, RGB / 255, RGB[..., ::-1].copy()[..., ::-1]):
        assert np.array_equal(load_image(image), RGB)
    for image in (RGB.astype(float), tensor.numpy(), RGB[:0], 7):
        with pytest.raises(RcnnError, match="expected"):
            load_image(image)


@pytest.mark.parametrize("side", [16_000, 100_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    content = save_image(tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    write(tmp_path / "a.png", content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(RcnnError, match="limit of 250,000,000 pixels"):
        load_image(tmp_path / "a.png")
