"""Memory is bounded by the model and the device, and not by the amount of data."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from torch import nn

from rcnn.model import batches
from rcnn.solvers import least_squares, ridge

GB = 10**9
SETTINGS = ridge.RegressionSettings(
    enabled=True, min_iou=0.6, ridge_lambda=50, feature_norm=20, max_pairs=None, shared_lambda=None, one_scale=False
)


def ridge_on_scaled(features, targets, ridge_lambda):
    """Give the predictions of scikit-learn's Ridge, in float64, on features with a mean norm of 20."""
    scaled = (features * 20 / features.norm(dim=1).mean()).double().numpy()
    return Ridge(ridge_lambda).fit(scaled, targets).predict(scaled)


@given(st.integers(1, 60), st.integers(1, 30), st.integers(1, 25), st.sampled_from([0.01, 1, 1000]))
def test_running_sums_give_scikit_learns_solution_however_the_rows_arrive(count, width, block, ridge_lambda):
    generator = torch.Generator().manual_seed(count)
    features = torch.randn(count, width, generator=generator) + 100
    targets = torch.randn(count, 4, generator=generator)
    sums = least_squares.RunningSums(width, outputs=4)
    for rows in zip(features.split(block), targets.split(block), strict=True):
        sums.add(*rows)
    fit, expected = sums.solve(ridge_lambda), Ridge(ridge_lambda).fit(features.double(), targets.double())
    np.testing.assert_allclose(fit.weight, expected.coef_, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(fit.bias, expected.intercept_, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("shared_lambda", [None, 200])
def test_regressors_that_are_fitted_in_blocks_equal_scikit_learns(monkeypatch, shared_lambda):
    monkeypatch.setattr(ridge, "_BLOCK_ENTRIES", 7 * 30)
    monkeypatch.setattr(least_squares, "_ENTRIES_ALWAYS_KEPT", 0)
    generator, rows = torch.Generator().manual_seed(0), torch.arange(200)
    features, deltas = torch.rand(200, 30, generator=generator), torch.randn(200, 4, generator=generator)
    labels = (rows % 10 == 0).long()  # one class has more pairs than features, and the other fewer
    weights, biases = ridge.fit_regressors(
        ridge.Pairs(rows // 5, rows % 5, labels, deltas),
        lambda image, rows: features[5 * image + rows],
        30,
        2,
        replace(SETTINGS, shared_lambda=shared_lambda),
        proposals_norm=None,
    )
    shared = ridge_on_scaled(features, deltas.numpy(), shared_lambda) if shared_lambda else np.zeros((200, 4))
    for label in range(2):
        own = (labels == label).numpy()
        expected = shared[own] + ridge_on_scaled(features[own], deltas.numpy()[own] - shared[own], 50)
        np.testing.assert_allclose(features[own] @ weights[label].T + biases[label], expected, atol=1e-4)


def test_the_memory_of_a_regressor_does_not_grow_with_its_pairs(monkeypatch):
    monkeypatch.setattr(ridge, "_BLOCK_ENTRIES", 100 * 256)
    monkeypatch.setattr(least_squares, "_ENTRIES_ALWAYS_KEPT", 0)
    rows = torch.arange(10_000)
    pairs = ridge.Pairs(rows // 100, rows % 100, rows * 0, torch.ones(len(rows), 4))

    def fit(_):
        return ridge.fit_regressors(pairs, lambda image, rows: torch.rand(len(rows), 256), 256, 1, SETTINGS, None)

    one_copy = len(rows) * 256 * 4
    tracemalloc.start()  # this sees NumPy's arrays, and the meter sees torch's
    try:
        in_torch = batches.activation_bytes(fit, torch.empty(0))
        in_numpy = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert in_torch + in_numpy < one_copy / 3


def test_activations_are_counted_while_they_are_alive():
    network = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(inplace=True), nn.Conv2d(16, 8, 1), nn.Conv2d(8, 4, 1))
    assert batches.activation_bytes(network, torch.zeros(1, 3, 10, 10)) == (3 + 16 + 8) * 10 * 10 * 4


@pytest.mark.parametrize(("free", "expected"), [(GB // 100, 1), (7 * GB, 16), (23 * GB, 64), (1000 * GB, 996)])
def test_four_threads_of_vgg16_fit_the_free_memory_of_a_gpu(monkeypatch, free, expected):
    """Tensors on the meta device have sizes but no content. VGG16's peak is two maps of 64 × 224 × 224 floats."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free // 2, 2 * free))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: free)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: free // 2)
    with torch.device("meta") as device:
        trunk = torchvision.models.vgg16(init_weights=False).features
    assert batches.activation_bytes(trunk, torch.zeros(1, 3, 224, 224, device=device)) == (3 + 2 * 64) * 224**2 * 4
    assert batches.crops_per_batch(trunk, 224, device) == expected


@given(st.integers(10**4, 10**8), st.integers(10**9, 10**11), st.integers(1, 4))
def test_batches_take_a_good_part_of_the_memory_and_under_half(crop_bytes, free, threads):
    assert free / 8 < batches.crops_that_fit(crop_bytes, free, threads) * crop_bytes * threads < free / 2
