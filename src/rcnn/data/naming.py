"""What the name of a folder, a list or an annotation file says about the images that it holds."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache

ROLES = ("train", "val", "test", "trainval")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\dA-Za-z_]+")
_ROLE_WORD = re.compile(r"(trainval|train|val|test)(?:ing|id|idate|idation)?(?:set|data|images|labels)?")
_KIND_WORD = re.compile(
    r"(image|img|photo|picture|pic|jpe?g|png|label|ann|anno|annot|annotation|instance|xml|txt|json|file|set)s?"
    r"|data|obj|gt|coco|pascal|voc|yolo|autosplit"
)


@cache
def telling_words(name: str) -> tuple[str, ...]:
    """Give the words of a name, less those that only say what kind of file it holds.

    `JPEGImages` and `labels` have none, and both `valid_images` and `Validation` give `("val",)`.
    """
    words = [word.casefold() for word in _WORD.findall(unicodedata.normalize("NFC", name))]
    words = [role[1] if (role := _ROLE_WORD.fullmatch(word)) else word for word in words]
    return tuple(word for word in words if not _KIND_WORD.fullmatch(word))


@cache
def place_of(folders: tuple[str, ...]) -> tuple[str, ...]:
    """Give the telling words of a path. `images/train` and `train/labels` are the same place."""
    return tuple(word for name in folders for word in telling_words(name))


@cache
def role_of(name: str) -> str | None:
    """Give the one of `ROLES` that a name speaks of: `train2017` is for training, and `valves` for nothing."""
    roles = {word for word in telling_words(name) if word in ROLES}
    if roles == {"train", "val"}:
        return "trainval"
    return roles.pop() if len(roles) == 1 else None


def is_plain_role(name: str) -> bool:
    """Tell whether a name is a role and at most a number, as `Test` and `val2017` are, and `test_tubes` is not."""
    return role_of(name) is not None and all(word in ROLES or word.isdigit() for word in telling_words(name))


def names_for(role: str, names: Iterable[str]) -> list[str]:
    """Choose the names that stand for a role. `train` rules out `cat_train` and `train2`, which else both count."""
    matches = [name for name in names if role_of(name) == role]
    return [name for name in matches if set(telling_words(name)) <= set(ROLES)] or matches
