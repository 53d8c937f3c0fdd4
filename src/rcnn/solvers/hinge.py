"""A linear SVM by dual coordinate descent (Hsieh et al., 2008), on 8-bit features.

It minimises ½‖w‖² + Σ costᵢ · max(0, 1 − signᵢ · w·xᵢ), where each x ends in a constant, `bias_feature`.
This is liblinear's method. But mining refits nearly the same rows again and again, and `LinearSVC` can
neither go on from the last solution nor run in threads, and it copies each byte into 24.
"""

from threading import Lock
from typing import NamedTuple

import numpy as np
from numba import njit
from sklearn.svm import LinearSVC

_NEAR_MARGIN = 0.05
_SWEEPS, _MAX_ROUNDS = 5, 200
_LIBLINEAR = Lock()  # its fits share one random generator, so in threads they could not be repeated


class Problem(NamedTuple):
    """Row i's features are `ranges[i, 0] + ranges[i, 1] * codes[i]`."""

    codes: np.ndarray
    ranges: np.ndarray
    signs: np.ndarray
    costs: np.ndarray
    bias_feature: float


@njit(cache=True, nogil=True, fastmath=True)
def _margin(problem: Problem, row: int, w: np.ndarray) -> tuple[np.floating, np.floating]:
    """Return sign · w·x, and ‖x‖²."""
    codes, (low, step) = problem.codes[row], problem.ranges[row]
    product = square = np.float32(0)
    for j in range(len(codes)):
        x = low + step * np.float32(codes[j])
        product += w[j] * x
        square += x * x
    return problem.signs[row] * (product + w[-1] * problem.bias_feature), square + problem.bias_feature**2


@njit(cache=True, nogil=True, fastmath=True)
def _margins(problem: Problem, w: np.ndarray) -> np.ndarray:
    return np.array([_margin(problem, row, w)[0] for row in range(len(problem.codes))])


@njit(cache=True, nogil=True, fastmath=True)
def _descend(problem: Problem, rows: np.ndarray, alphas: np.ndarray, w: np.ndarray) -> None:
    for row in rows:
        margin, square = _margin(problem, row, w)
        alpha = min(max(alphas[row] + (1 - margin) / square, 0), problem.costs[row])
        change, alphas[row] = np.float32((alpha - alphas[row]) * problem.signs[row]), alpha
        if change:
            codes, (low, step) = problem.codes[row], problem.ranges[row]
            for j in range(len(codes)):
                w[j] += change * (low + step * np.float32(codes[j]))
            w[-1] += change * problem.bias_feature


def solve(problem: Problem, alphas: np.ndarray, w: np.ndarray, tolerance: float) -> tuple[np.ndarray, float]:
    """Improve the dual variables and the float32 w = Σ alpha · sign · x in place, until within `tolerance`.

    Returns each row's margin, and the dual objective: a lower bound on the minimum, with these rows or more.
    """
    rng = np.random.default_rng(0)
    for remaining in reversed(range(_MAX_ROUNDS)):
        margins, penalty = _margins(problem, w), float(np.square(w).sum()) / 2
        bound = float(alphas.sum()) - penalty
        if not remaining or penalty + (problem.costs * (1 - margins).clip(min=0)).sum() <= bound * (1 + tolerance):
            break
        settled = np.where(margins > 1, alphas == 0, alphas == problem.costs) & (abs(margins - 1) > _NEAR_MARGIN)
        moving = np.flatnonzero(~settled)
        _descend(problem, np.concatenate([rng.permutation(moving) for _ in range(_SWEEPS)]), alphas, w)
    return margins, bound


def solve_with_sklearn(
    problem: Problem, alphas: np.ndarray, w: np.ndarray, tolerance: float
) -> tuple[np.ndarray, float]:
    """Solve from the start with `LinearSVC`. It hides its dual variables, so its objective stands in for the bound."""
    codes, ranges, signs, costs, bias_feature = problem
    if len(np.unique(signs)) < 2:  # which LinearSVC refuses
        return np.zeros(len(signs)), 0.0
    model = LinearSVC(loss="hinge", intercept_scaling=bias_feature, tol=10 * tolerance, max_iter=10**5, random_state=0)
    with _LIBLINEAR:
        model.fit(ranges[:, :1] + ranges[:, 1:] * codes, signs, sample_weight=costs)
    w[:] = np.append(model.coef_, model.intercept_ / bias_feature)
    margins = _margins(problem, w)
    return margins, float(np.square(w).sum() / 2 + (costs * (1 - margins).clip(min=0)).sum())


SOLVERS = {"warm": solve, "sklearn": solve_with_sklearn}
