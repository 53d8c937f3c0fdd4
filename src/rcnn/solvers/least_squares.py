"""Ridge regression on rows that arrive in blocks: the w and b that minimise ‖Xw + b − t‖² + λ‖w‖²."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import blas, cho_factor, cho_solve
from sklearn.linear_model import Ridge
from torch import Tensor

_ENTRIES_ALWAYS_KEPT = 2**26


class Affine(NamedTuple):
    """This map has `[K, D]` weights and `[K]` biases."""

    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weight.T + self.bias


class KeptRows:
    """This keeps one copy of the rows, for scikit-learn, which cannot take them in parts."""

    def __init__(self, count: int, width: int, outputs: int) -> None:
        self.features, self.targets, self.count = torch.empty(count, width), torch.empty(count, outputs), 0

    def add(self, features: Tensor, targets: Tensor) -> None:
        rows = slice(self.count, self.count + len(features))
        self.features[rows], self.targets[rows], self.count = features, targets, rows.stop

    def solve(self, ridge_lambda: float) -> Affine:
        """Return the solution. This overwrites the rows."""
        ridge = Ridge(ridge_lambda, copy_X=False).fit(self.features.numpy(), self.targets.numpy())
        return Affine(torch.from_numpy(ridge.coef_).float(), torch.from_numpy(ridge.intercept_).float())


class RunningSums:
    """This keeps only the sums that the normal equations need, which take 8·D² bytes however many rows there are.

    With X and t centred on their means, those equations are (XᵀX + λI) w = Xᵀt. The sums are in float64, as centring
    them afterwards subtracts numbers that are nearly equal.
    """

    def __init__(self, width: int, outputs: int) -> None:
        self.gram = np.zeros((width, width), order="F")  # in this order, BLAS updates its upper triangle in place
        self.products = np.zeros((width, outputs))
        self.feature_sum, self.target_sum, self.count = np.zeros(width), np.zeros(outputs), 0

    def add(self, features: Tensor, targets: Tensor) -> None:
        x, t = features.double().numpy(), targets.double().numpy()
        self.gram = blas.dsyrk(1, x.T, beta=1, c=self.gram, overwrite_c=True)
        self.products += x.T @ t
        self.feature_sum += x.sum(axis=0)
        self.target_sum += t.sum(axis=0)
        self.count += len(x)

    def solve(self, ridge_lambda: float) -> Affine:
        """Return the solution. This overwrites the sums."""
        feature_mean, target_mean = self.feature_sum / self.count, self.target_sum / self.count
        gram = blas.dsyr(-self.count, feature_mean, a=self.gram, overwrite_a=True)
        gram[np.diag_indices_from(gram)] += ridge_lambda
        products = self.products - self.count * np.outer(feature_mean, target_mean)
        weight = cho_solve(cho_factor(gram, overwrite_a=True, check_finite=False), products, check_finite=False).T
        bias = target_mean - weight @ feature_mean
        return Affine(torch.from_numpy(weight).float(), torch.from_numpy(bias).float())


def least_squares_for(count: int, width: int, outputs: int) -> KeptRows | RunningSums:
    """Choose how to hold `count` rows. They are kept if they are small, or fewer than the sums would have."""
    if count <= width or count * width <= _ENTRIES_ALWAYS_KEPT:
        return KeptRows(count, width, outputs)
    return RunningSums(width, outputs)
