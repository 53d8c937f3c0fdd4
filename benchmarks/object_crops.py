"""Write the objects of a labelled split as an ImageFolder, for `rcnn pretrain`. Every tenth image goes to val/."""

from pathlib import Path

import typer
from PIL import Image

from rcnn.data.formats import open_data
from rcnn.data.images import load_image
from rcnn.data.loading import load_dataset
from rcnn.files import safe_name


def main(data: Path, out: Path, split: str = "train") -> None:
    dataset = load_dataset(open_data(data), [split])
    for number, record in enumerate(dataset.splits[split]):
        image = Image.fromarray(load_image(record.file))
        for row in (~record.ignored).nonzero()[0]:
            folder = out / ("train" if number % 10 else "val") / safe_name(dataset.classes[record.labels[row]])
            folder.mkdir(parents=True, exist_ok=True)
            crop = image.crop(record.boxes[row].tolist())
            crop.thumbnail((128, 128))
            crop.save(folder / f"{number}-{row}.jpg", quality=90)


if __name__ == "__main__":
    typer.run(main)
