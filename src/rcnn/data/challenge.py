"""Recognising the PASCAL VOC challenge's own folders from 2010 on, which differ from 2007's in two ways.

Their AP is the area under the curve, and not the mean of 11 points. Their test labels are secret: the test archive's
annotation files are for the action and layout tasks, and mark only some people in some of the images.
"""

import re
from pathlib import Path

from rcnn.data.text import read_start

_FOLDER_TAG = re.compile(r"<folder>VOC201[012]</folder>")
_IMAGE_STEM = re.compile(r"20(0[7-9]|1[0-2])_\d{6}")


def is_from_2010_on(label: Path) -> bool:
    """Tell whether an annotation file is one of these. Users' own data often has the folder's name, but not both."""
    return bool(_IMAGE_STEM.fullmatch(label.stem) and _FOLDER_TAG.search(read_start(label)))


def official_metric(root: Path) -> str:
    """Name the rule that the data at `root` is scored by. With 2007 beside a later year, its test split decides."""
    places = ("Annotations", "VOC*/Annotations", "*/VOC*/Annotations")
    folders = [folder for place in places for folder in root.expanduser().glob(place)]
    examples = [label for folder in folders for label in sorted(folder.glob("[!.]*.xml"))[:1]]
    return "voc12" if examples and all(map(is_from_2010_on, examples)) else "voc07"
