import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import random_boxes
from hypothesis import given
from hypothesis import strategies as st

from rcnn import boxes
from rcnn.model.packing import pack, unpack
from rcnn.model.sampling import interpolate, sample_map, sample_pixels
from rcnn.model.warp import SHAPES, Warp, Windows

seeds = st.integers(0, 10_000)
BLACK, UNIT = (0, 0, 0), (1, 1, 1)


def some_boxes(seed, count=8):
    return torch.from_numpy(random_boxes(np.random.default_rng(seed), count))


@given(seeds)
def test_decoding_inverts_encoding(seed):
    proposals, objects = some_boxes(seed), some_boxes(seed + 1)
    torch.testing.assert_close(boxes.decode(proposals, boxes.encode(proposals, objects)), objects, atol=1e-3, rtol=0)


def test_targets_are_the_papers():
    targets = boxes.encode(torch.tensor([[0.0, 0, 10, 20]]), torch.tensor([[5.0, 0, 25, 10]]))
    assert targets[0].tolist() == pytest.approx([1, -0.25, np.log(2), np.log(0.5)])


def crop_of(box, mode="anisotropic", padding=16, size=227, mean=BLACK):
    """One channel of the crop of a white box on a grey 600×400 image."""
    image = torch.full((400, 600, 3), 100, dtype=torch.uint8)
    image[box[1] : box[3], box[0] : box[2]] = 255
    windows = Warp(mode, padding)(torch.tensor([box], dtype=torch.float32), (600, 400))
    return sample_pixels(image, windows, size, mean, UNIT)[0, 0]


def span(line):
    inside = line.nonzero().flatten()
    return inside[0].item(), inside[-1].item() + 1


@pytest.mark.parametrize("padding", [0, 16, 40])
@pytest.mark.parametrize("box", [(200, 150, 330, 220), (0, 0, 90, 130), (450, 300, 600, 400), (0, 0, 600, 400)])
def test_context_is_padding_pixels_of_the_crop_also_at_borders(box, padding):
    white = crop_of(box, padding=padding) > 178
    assert span(white[113]) == span(white[:, 113]) == (padding, 227 - padding)


def test_other_crop_sizes_keep_the_proportion():
    assert span(crop_of((200, 150, 330, 220), size=454)[227] > 178) == (32, 422)


def test_outside_the_image_is_the_mean():
    crop = crop_of((0, 0, 90, 130), mean=(30, 30, 30))
    assert (crop[:16] == 0).all() and (crop[:, :16] == 0).all()
    assert (crop[113, 215:] == 70).all()


def test_isotropic_modes_keep_the_shape_and_differ_in_context():
    box = (200, 150, 395, 215)  # 195 × 65, so the crop is at the image's scale
    context, masked = crop_of(box, "isotropic_context"), crop_of(box, "isotropic")
    for crop in (context, masked):
        assert span(crop[113] > 178) == (16, 211) and span(crop[:, 113] > 178) == (81, 146)
    assert span(context[:, 113] > 0) == (0, 227)
    assert span(masked[:, 113] > 0) == (65, 162)


def test_a_regions_own_mean_centres_its_visible_part():
    crop = crop_of((0, 0, 90, 130), mean="region")
    assert crop.mean().item() == pytest.approx(0, abs=1e-2) and (crop[:16] == 0).all() and crop.std() > 10


@given(seeds, st.sampled_from(list(SHAPES)))
def test_crops_are_opencvs(seed, mode):
    noise = torch.rand(1, 3, 12, 12, generator=torch.Generator().manual_seed(seed)) * 255
    image = F.interpolate(noise, (80, 100), mode="bilinear")[0].permute(1, 2, 0).contiguous().byte()
    extent = Warp(mode)(some_boxes(seed), (100, 80)).extent
    for crop, (x1, y1, x2, y2) in zip(interpolate(image, extent, 33), extent.numpy() * [100, 80, 100, 80], strict=True):
        dx, dy = (x2 - x1) / 33, (y2 - y1) / 33
        to_image = np.array([[dx, 0, x1 + (dx - 1) / 2], [0, dy, y1 + (dy - 1) / 2]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        expected = cv2.warpAffine(image.numpy(), to_image, (33, 33), flags=flags, borderMode=cv2.BORDER_REPLICATE)
        assert abs(crop.permute(1, 2, 0).numpy() - expected).max() <= 1


@given(seeds)
def test_map_samples_are_exact_area_means(seed):
    rng, fine = np.random.default_rng(seed), 4
    feature_map = torch.from_numpy(rng.normal(size=(9, 11, 5))).float()
    x, y = rng.integers(-8, 20, 2)
    width, height = 3 * rng.integers(fine, 10, 2)
    dense = F.pad(feature_map.permute(2, 0, 1).repeat_interleave(fine, 1).repeat_interleave(fine, 2), (40,) * 4)
    expected = F.adaptive_avg_pool2d(dense[:, y + 40 : y + 40 + height, x + 40 : x + 40 + width], 3)

    extent = torch.tensor([[x, y, x + width, y + height]]) / torch.tensor([44, 36, 44, 36])
    sampled = sample_map(feature_map, Windows(extent, extent.clamp(0, 1)), 3)[0]
    torch.testing.assert_close(sampled, expected, atol=1e-4, rtol=0)


def test_parts_smaller_than_a_cell_are_bilinear_samples_and_have_gradients():
    feature_map = torch.rand(10, 10, 2, generator=torch.Generator().manual_seed(0), requires_grad=True)
    extent = torch.tensor([[0.31, 0.42, 0.43, 0.5]])
    sampled = sample_map(feature_map, Windows(extent, extent), 2)
    grid = torch.tensor([[[[x, y] for x in (0.34, 0.40)] for y in (0.44, 0.48)]]) * 2 - 1
    expected = F.grid_sample(feature_map.permute(2, 0, 1)[None], grid, align_corners=False)
    torch.testing.assert_close(sampled, expected, atol=1e-4, rtol=0)
    ours, theirs = (torch.autograd.grad(result.sum(), feature_map)[0] for result in (sampled, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@given(seeds)
def test_packing_loses_half_a_step_at_most_and_nothing_the_second_time(seed):
    features = torch.randn(5, 64, generator=torch.Generator().manual_seed(seed))
    features[0] = 0
    codes, ranges = pack(features)
    assert ((unpack(codes, ranges) - features).abs() <= ranges[:, 1:] * 0.501).all()
    assert torch.equal(pack(unpack(codes, ranges))[0], codes)
