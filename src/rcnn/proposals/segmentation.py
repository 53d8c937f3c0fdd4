"""Felzenszwalb and Huttenlocher's graph segmentation, on a 4-connected pixel grid.

Indices are unsigned throughout, which spares numba its check for negative ones.
"""

import numpy as np
from numba import njit

Index = np.uint32

STEPS_PER_LEVEL = 8
"""Edge weights are rounded to an eighth of a grey level, so that a counting sort orders them."""
_WEIGHT_COUNT = 443 * STEPS_PER_LEVEL  # the longest colour distance is 255·√3


@njit(cache=True, nogil=True, fastmath=True)
def _distances(planes: np.ndarray, offset: int) -> np.ndarray:
    """Return the rounded colour distance from each pixel of `[3, H·W]` to the one `offset` further on."""
    count = planes.shape[1] - offset
    a, b, c = planes[0], planes[1], planes[2]
    next_a, next_b, next_c = a[offset:], b[offset:], c[offset:]
    result = np.empty(count, np.uint16)
    for i in range(count):
        x, y, z = a[i] - next_a[i], b[i] - next_b[i], c[i] - next_c[i]
        result[i] = np.int32(np.sqrt(x * x + y * y + z * z) * np.float32(STEPS_PER_LEVEL) + np.float32(0.5))
    return result


@njit(cache=True, nogil=True)
def sorted_edges(planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the edges of a `[3, H, W]` float image by rising weight, and where each weight's run ends.

    Edge 2p joins pixel p to its right neighbour; edge 2p + 1 joins it to the one below.
    """
    _, height, width = planes.shape
    flat = planes.reshape(3, height * width)
    across, down = _distances(flat, 1), _distances(flat, width)
    across[width - 1 :: width] = _WEIGHT_COUNT  # a row's end has no right neighbour: sort it out of reach
    counts = np.zeros(_WEIGHT_COUNT + 1, np.uint32)
    for weights in (across, down):
        for weight in weights:
            counts[weight] += 1
    cursor = (np.cumsum(counts) - counts).astype(np.uint32)
    edges = np.empty(len(across) + len(down), np.uint32)
    for direction, weights in enumerate((across, down)):
        for pixel in range(len(weights)):
            weight = weights[pixel]
            edges[cursor[weight]] = 2 * pixel + direction
            cursor[weight] += 1
    return edges, cursor[:-1]


@njit(inline="always")
def _root(parent: np.ndarray, node: Index) -> Index:
    above = parent[node]
    while True:
        top = parent[above]
        if top == above:
            return top
        parent[node] = top
        node, above = above, top


@njit(inline="always")
def _roots_of_edge(parent: np.ndarray, edge: int, width: int) -> tuple[Index, Index]:
    pixel = Index(edge >> 1)
    return _root(parent, pixel), _root(parent, Index(pixel + 1 + (edge & 1) * (width - 1)))


@njit(inline="always")
def _join(parent: np.ndarray, sizes: np.ndarray, a: Index, b: Index) -> Index:
    large, small = (a, b) if sizes[a] >= sizes[b] else (b, a)
    parent[small] = large
    sizes[large] += sizes[small]
    return large


@njit(cache=True, nogil=True, error_model="numpy")
def segment(edges: np.ndarray, ends: np.ndarray, height: int, width: int, k: int) -> tuple[np.ndarray, int]:
    """Return `[H, W]` region labels at scale `k`, and their number. Regions under `k` pixels join a neighbour."""
    parent = np.arange(height * width, dtype=np.uint32)
    sizes = np.ones(height * width, np.uint32)
    scale = np.float32(k * STEPS_PER_LEVEL)
    tolerance = np.full(height * width, scale, np.float32)
    refused = np.empty_like(edges)
    refused_count = start = 0
    for weight, end in enumerate(ends):
        for edge in edges[start:end]:
            a, b = _roots_of_edge(parent, edge, width)
            if a == b:
                continue
            if weight <= min(tolerance[a], tolerance[b]):
                root = _join(parent, sizes, a, b)
                tolerance[root] = np.float32(weight) + scale / np.float32(sizes[root])
            else:
                refused[refused_count] = edge
                refused_count += min(sizes[a], sizes[b]) < k
        start = end

    for edge in refused[:refused_count]:
        a, b = _roots_of_edge(parent, edge, width)
        if a != b and min(sizes[a], sizes[b]) < k:
            _join(parent, sizes, a, b)

    labels = np.empty(height * width, np.uint32)
    count = 0
    for pixel in range(len(parent)):
        if parent[pixel] == pixel:
            labels[pixel] = count
            count += 1
    for pixel in range(len(parent)):
        labels[pixel] = labels[_root(parent, Index(pixel))]
    return labels.reshape(height, width), count
