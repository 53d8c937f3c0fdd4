from dataclasses import replace

import numpy as np
import pytest
import spy
import torch
from helpers import assert_saved_as_scored, metrics, record
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import box_iou

from rcnn import Detector, Regions
from rcnn.cli.launch import compose
from rcnn.data.formats import open_data
from rcnn.data.loading import load_dataset
from rcnn.data.views import image_of
from rcnn.finetune.muon import orthogonalise
from rcnn.model.edge_network import Edges
from rcnn.proposals.assignment import assign
from rcnn.proposals.base import Example

AUGMENTATION = replace(compose([]).views, side=64, turns=0.5)


def test_the_parts_learn_the_blocks_and_the_refiner_tightens_their_boxes(learned_run, blocks):
    result = metrics(learned_run)
    assert result["map"] > 0.97 and result["proposal_recall"] == 1 and result["coco"]["ap75"] > 0.95
    assert_saved_as_scored(learned_run, blocks)
    detector, before, after = Detector.load(learned_run), [], []
    for image in load_dataset(open_data(blocks), ["test"]).splits["test"]:
        objects = torch.from_numpy(image.boxes)
        loose = objects + torch.tensor([-3, 2, 3, 4])
        before += box_iou(objects, loose).amax(dim=1)
        after += box_iou(objects, detector(image.file, 0, proposals=loose)["boxes"]).amax(dim=1)
    assert np.mean(before) < 0.75 and np.mean(after) > 0.9


@pytest.mark.parametrize("shape", [(1, 1), (8, 2000), (2000, 8), (300, 300)])
def test_odd_and_empty_images_give_no_objects(learned_run, shape):
    assert not len(Detector.load(learned_run)(np.full((*shape, 3), 200, np.uint8))["boxes"])


def test_two_ranks_learn_as_well(learned_run, learned_parts, tmp_path):
    codes, errors = spy.run(["train", *learned_parts, "cache_dir=cache", "run_dir=run", "trainer=ddp"], spy.tasks(2))
    assert codes == [0, 0], errors
    result = metrics(tmp_path / "run")
    assert result["map"] > 0.97 and result["coco"]["ap75"] > 0.95


@given(st.integers(0, 10_000), st.sampled_from([0.3, 1, 2]))
def test_a_views_box_is_on_its_object(tmp_path_factory, seed, scale):
    pixels, path = np.zeros((90, 150, 3), np.uint8), tmp_path_factory.getbasetemp() / "one-object.png"
    pixels[20:50, 70:130, 0] = 255
    Image.fromarray(pixels).save(path)
    image = replace(record([[70, 20, 130, 50]], size=(150, 90)), path=path)
    view = AUGMENTATION.view(image, scale, np.ones(1), np.random.default_rng(seed))
    rendered = image_of(view).astype(int)
    rows, columns = (rendered[..., 0] - rendered[..., 2] > 70).nonzero()
    assert rendered.shape == (64, 64, 3) and (len(view.boxes) or len(rows) <= 64)
    if len(rows) and len(view.boxes):
        np.testing.assert_allclose(
            view.boxes[0], [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1.6
        )


def test_each_object_gets_its_most_central_cell_on_the_map_of_its_size():
    def centres(count):
        return (torch.cartesian_prod(torch.arange(count), torch.arange(count)).flip(1) + 0.5) * 160 / count

    cells = torch.cat([centres(10), centres(20)])
    objects = Regions(torch.tensor([[8.0, 8, 104, 104], [128, 128, 136, 136]]), labels=torch.tensor([2, 5]))
    targets = assign(Example({}, objects, Regions(torch.tensor([[112.0, 0, 160, 48]]))), cells)
    (peaks,) = (targets.closeness == 1).nonzero().T
    assert cells[peaks].tolist() == [[56, 56], [132, 132]] and peaks[0] < 100 <= peaks[1]
    assert targets.labels[peaks].tolist() == [2, 5] and (~targets.counted).sum() == 3 * 3 + 6 * 6


@given(st.integers(0, 10_000))
def test_the_edges_that_have_the_least_loss_are_the_objects_own(seed):
    generator, windows = torch.Generator().manual_seed(seed), torch.tensor([[10.0, 20, 74, 52]])
    fractions = 0.1 + 0.35 * torch.rand(1, 4, generator=generator) + torch.tensor([0, 0, 0.45, 0.45])
    objects = windows[:, :2].tile(2) + fractions * torch.tensor([64, 32]).tile(2)
    shares = (1 - (torch.arange(32) + 0.5 - 32 * fractions[..., None]).abs()).clamp(min=1e-9)
    best = Edges(shares.log(), windows)
    torch.testing.assert_close(best.boxes(), objects, atol=1e-3, rtol=0)
    other = Edges(best.logits + 5 * torch.randn(1, 4, 32, generator=generator), windows)
    vague = Edges(best.logits / 10, windows)
    assert best.loss(objects) <= other.loss(objects) and best.log_quality() > vague.log_quality()


@pytest.mark.parametrize("shape", [(16, 90), (90, 16)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalise(matrix) @ right.T
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-4, rtol=0)
    assert values.diag().min() > 0.6 and values.diag().max() < 1.25
