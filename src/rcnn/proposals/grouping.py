"""Hierarchical grouping: merge the most similar neighbours until one region is left."""

import heapq

import numpy as np
from numba import njit

from rcnn.proposals.appearance import COLOUR_LENGTH


@njit(cache=True, nogil=True)
def region_layout(labels: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each region's xyxy box and pixel count, and the `[P, 2]` pairs of regions that touch."""
    height, width = labels.shape
    boxes = np.zeros((count, 4), np.int32)
    boxes[:, 0], boxes[:, 1] = width, height
    sizes = np.zeros(count, np.int32)
    contacts = np.empty(2 * labels.size, np.int64)
    latest_contact = np.arange(count)  # drops most repeats before the sort
    found = 0
    for y in range(height):
        start = 0
        for end in range(1, width + 1):
            label = labels[y, start]
            if end < width and labels[y, end] == label:
                continue
            sizes[label] += end - start
            boxes[label, 0], boxes[label, 1] = min(boxes[label, 0], start), min(boxes[label, 1], y)
            boxes[label, 2], boxes[label, 3] = max(boxes[label, 2], end), y + 1
            # Every contact shows where a run starts: on its left, above it or below it.
            for other in (
                labels[y, max(start - 1, 0)],
                labels[max(y - 1, 0), start],
                labels[min(y + 1, height - 1), start],
            ):
                low, high = min(label, other), max(label, other)
                if low != high and latest_contact[high] != low and found < len(contacts):
                    latest_contact[high] = low
                    contacts[found] = low * count + high
                    found += 1
            start = end
    codes = np.unique(contacts[:found])
    return boxes, sizes, np.stack((codes // count, codes % count), axis=1)


@njit(inline="always")
def _intersection(histograms: np.ndarray, a: int, b: int, start: int, end: int) -> np.float32:
    total = np.float32(0)
    for i in range(np.uint32(start), np.uint32(end)):
        x, y = histograms[a, i], histograms[b, i]
        total += x if x < y else y
    return total


@njit(cache=True, nogil=True, fastmath=True)
def _similarity(
    a: int, b: int, boxes: np.ndarray, sizes: np.ndarray, histograms: np.ndarray, cues: np.ndarray, area: int
) -> float:
    joint_size = sizes[a] + sizes[b]
    joint_width = max(boxes[a, 2], boxes[b, 2]) - min(boxes[a, 0], boxes[b, 0])
    joint_height = max(boxes[a, 3], boxes[b, 3]) - min(boxes[a, 1], boxes[b, 1])
    total = cues[2] * (1 - joint_size / area) + cues[3] * (1 - (joint_width * joint_height - joint_size) / area)
    if cues[0]:
        total += _intersection(histograms, a, b, 0, COLOUR_LENGTH)
    if cues[1]:
        total += _intersection(histograms, a, b, COLOUR_LENGTH, histograms.shape[1])
    return total


@njit(cache=True, nogil=True, fastmath=True)
def group(
    boxes: np.ndarray, sizes: np.ndarray, pairs: np.ndarray, histograms: np.ndarray, cues: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes of all 2n − 1 regions in the order that they formed, and the n − 1 pairs that were merged.

    `cues` says which of colour, texture, size and fill count towards similarity.
    """
    count, area = len(sizes), sizes.sum()
    boxes = np.concatenate((boxes, boxes[1:]))
    sizes = np.concatenate((sizes, sizes[1:]))
    histograms = np.concatenate((histograms, histograms[1:]))
    merged_into = np.arange(len(sizes))
    merges = np.empty((count - 1, 2), np.int64)
    seen_by = np.arange(len(sizes))
    neighbours = [[0][:0] for _ in range(len(sizes))]
    heap = [(0.0, 0, 0)][:0]
    for a, b in pairs:
        neighbours[a].append(b)
        neighbours[b].append(a)
        heap.append((-_similarity(a, b, boxes, sizes, histograms, cues, area), a, b))
    heapq.heapify(heap)

    for new in range(count, len(sizes)):
        _, a, b = heapq.heappop(heap)
        while merged_into[a] != a or merged_into[b] != b:
            _, a, b = heapq.heappop(heap)
        merged_into[a] = merged_into[b] = new
        merges[new - count, 0], merges[new - count, 1] = a, b
        sizes[new] = sizes[a] + sizes[b]
        for axis in range(2):
            boxes[new, axis] = min(boxes[a, axis], boxes[b, axis])
            boxes[new, axis + 2] = max(boxes[a, axis + 2], boxes[b, axis + 2])
        share = np.float32(sizes[a] / sizes[new])
        for i in range(histograms.shape[1]):
            histograms[new, i] = histograms[b, i] + share * (histograms[a, i] - histograms[b, i])
        for part in (a, b):
            for other in neighbours[part]:
                while merged_into[other] != other:
                    merged_into[other] = merged_into[merged_into[other]]
                    other = merged_into[other]
                if seen_by[other] != new:
                    seen_by[other] = new
                    neighbours[new].append(other)
                    similarity = _similarity(new, other, boxes, sizes, histograms, cues, area)
                    heapq.heappush(heap, (-similarity, other, new))
    return boxes, merges
