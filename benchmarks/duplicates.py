"""Plant rescaled, recompressed copies of training images among the validation images, and look for them."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import typer
from common import records_of, timed
from PIL import Image

from rcnn.data.duplicates import find_duplicates
from rcnn.reports.tables import print_table


def main(data: Path, first: str = "train", second: str = "val", copies: int = 50) -> None:
    rng, originals, others = np.random.default_rng(0), records_of(data, first), records_of(data, second)
    with tempfile.TemporaryDirectory() as folder:
        planted = set()
        for index in rng.choice(len(originals), copies, replace=False):
            record, scale = originals[index], rng.uniform(0.3, 1.6)
            copy = Path(folder, record.file.name)
            resized = Image.open(record.file).resize([round(side * scale) for side in record.size])
            resized.save(copy, quality=int(rng.integers(25, 90)))
            others.append(replace(record, path=copy, digest=copy.name, photo_id=None))
            planted.add((record.file, copy))
        seconds, pairs = timed(find_duplicates, originals, others)
    found = [pair.similarity for pair in pairs if pair[:2] in planted]
    print(f"Found {len(found)} of {copies} in {seconds:.0f} s; the least similar scores {min(found):.3f}.")
    rest = ([pair.first.name, pair.second.name, *pair[2:]] for pair in pairs if pair[:2] not in planted)
    print_table([first, second, "evidence", "similarity"], rest)


if __name__ == "__main__":
    typer.run(main)
