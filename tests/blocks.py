"""A data set that a detector really learns in seconds: coloured blocks, among grey ones that are not objects."""

import json

import numpy as np
from PIL import Image

COLOURS = {"red": (210, 50, 40), "green": (40, 190, 60), "blue": (50, 70, 220)}
WIDTH, HEIGHT = 128, 96


def draw_blocks(rng):
    """Each quarter of the image has a block."""
    pixels, objects = np.full((HEIGHT, WIDTH, 3), rng.integers(170, 230), float), []
    for quarter, name in enumerate(rng.permutation([*COLOURS, "grey"])):
        width, height = rng.integers(24, 48), rng.integers(22, 36)
        x = quarter % 2 * WIDTH // 2 + rng.integers(4, WIDTH // 2 - width - 3)
        y = quarter // 2 * HEIGHT // 2 + rng.integers(4, HEIGHT // 2 - height - 3)
        pixels[y : y + height, x : x + width] = COLOURS.get(name, (70, 70, 70)) + rng.normal(0, 10, 3)
        if name in COLOURS:
            objects.append((list(COLOURS).index(name), [int(x), int(y), int(width), int(height)]))
    return (pixels + rng.normal(0, 8, pixels.shape)).clip(0, 255).astype(np.uint8), objects


def write_blocks(folder, **counts):
    """Write COCO files, one for each split."""
    for seed, (split, count) in enumerate(counts.items()):
        (folder / split).mkdir(parents=True)
        images, annotations = [], []
        for number in range(count):
            pixels, objects = draw_blocks(np.random.default_rng([seed, number]))
            name = f"{split}-{'abcdefghijklmnopqrstuvwxyz'[number % 26]}{number // 26}x.png"
            Image.fromarray(pixels).save(folder / split / name)
            images.append({"id": 1000 * seed + number, "file_name": name})
            annotations += [{"image_id": images[-1]["id"], "category_id": label, "bbox": box} for label, box in objects]
        categories = [{"id": label, "name": name} for label, name in enumerate(COLOURS)]
        document = {"images": images, "annotations": annotations, "categories": categories}
        (folder / split / "_annotations.coco.json").write_text(json.dumps(document))
    return folder
