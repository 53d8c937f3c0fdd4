import struct
import zlib

import cv2
import numpy as np
import pytest
import torch
from helpers import rcnn, save_image, write
from PIL import Image

from rcnn import RcnnError
from rcnn.data.images import check_image, find_images, load_image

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


RAMP = np.arange(20 * 30 * 3).reshape(20, 30, 3) % 256


def sensor_counts(twin, bits):
    """What a sensor of `bits` bits records, with noise in the bits that the 8-bit twin lacks."""
    return (twin << (bits - 8)) + np.random.default_rng(0).integers(0, 1 << (bits - 8), twin.shape)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(
    ("suffix", "dtype"), [(".png", "uint16"), (".tif", "uint16"), (".tif", "int32"), (".tif", "float32")]
)
def test_deep_grey_files_equal_their_8_bit_twin(tmp_path, bits, suffix, dtype):
    Image.fromarray(sensor_counts(RAMP[..., 0], bits).astype(dtype)).save(tmp_path / f"a{suffix}")
    assert np.array_equal(load_image(tmp_path / f"a{suffix}"), np.dstack([RAMP[..., 0]] * 3))


@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("with_alpha", [False, True])
def test_deep_colour_files_and_arrays_equal_their_8_bit_twin(tmp_path, bits, suffix, with_alpha):
    counts, path = sensor_counts(RAMP, bits).astype(np.uint16), tmp_path / f"a{suffix}"
    cv2.imwrite(path, cv2.cvtColor(counts, cv2.COLOR_RGB2BGRA if with_alpha else cv2.COLOR_RGB2BGR))
    with Image.open(path) as opened:
        assert all(np.array_equal(load_image(source), RAMP) for source in (path, opened, counts))


def test_dark_frames_stay_dark_and_a_dead_pixel_does_not_darken_the_rest(tmp_path):
    dark = RAMP[..., 0] // 6
    for counts in (dark << 4, dark << 8, dark * 257):
        assert np.array_equal(load_image(counts.astype(np.uint16))[..., 0], dark)
    Image.fromarray(sensor_counts(dark, 12).astype(np.uint16)).save(tmp_path / "a.tif", tiffinfo={281: 4095})
    assert np.array_equal(load_image(tmp_path / "a.tif")[..., 0], dark)
    counts = sensor_counts(RAMP, 12).astype(np.uint16)
    counts[0, 0] = 65535
    assert np.array_equal(load_image(counts)[1:], RAMP[1:])


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_a_deep_image_is_turned_upright(tmp_path, suffix):
    exif, path = Image.Exif(), tmp_path / f"a{suffix}"
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RAMP[..., 0] << 4).astype(np.uint16)).save(path, exif=exif)
    assert np.array_equal(load_image(path)[..., 0], RAMP[..., 0]) and check_image(path)[0] == (30, 20)


def test_avif_is_read(tmp_path):
    Image.new("RGB", (16, 16), (200, 30, 90)).save(tmp_path / "a.avif", quality=100)
    np.testing.assert_allclose(load_image(*find_images(tmp_path))[8, 8], (200, 30, 90), atol=3)


def test_detect_names_heic_files_and_tiffs_of_several_pages(run_dir, tmp_path, capsys):
    save_image(tmp_path / "in/one.tif")
    save_image(tmp_path / "in/stack.tif", save_all=True, append_images=[Image.new("RGB", (60, 40))])
    write(tmp_path / "in/phone.HEIC", b"\0\0\0\x18ftypheic")
    assert rcnn("detect", run_dir, "in") == 1
    printed = capsys.readouterr()
    assert "one.tif: " in printed.out
    assert "stack.tif: a TIFF of several pages" in printed.err and "phone.HEIC: HEIC images are not" in printed.err
