"""The upright box around each kind of shape that labelling tools draw."""

import math
from collections.abc import Sequence

Box = tuple[float, float, float, float]
NOT_AN_AREA = "shapes are points, lines or tags, and are left out"


def centred_box(x: float, y: float, width: float, height: float) -> Box:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def enclosing_box(points: Sequence[Sequence[float]]) -> Box:
    xs, ys = [point[0] for point in points], [point[1] for point in points]
    return min(xs), min(ys), max(xs), max(ys)


def turned_box(box: Box, degrees: float) -> Box:
    """Enclose a box that is turned about its centre."""
    if not degrees:
        return box
    x1, y1, x2, y2 = box
    width, height = abs(x2 - x1), abs(y2 - y1)
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    return centred_box((x1 + x2) / 2, (y1 + y2) / 2, width * cos + height * sin, width * sin + height * cos)


def ellipse_box(x: float, y: float, x_radius: float, y_radius: float, degrees: float = 0) -> Box:
    """Enclose an ellipse that is turned about its centre."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_width, half_height = math.hypot(x_radius * cos, y_radius * sin), math.hypot(x_radius * sin, y_radius * cos)
    return centred_box(x, y, 2 * half_width, 2 * half_height)
