"""Which of a data set's own splits are used for training, validation and testing."""

from collections.abc import Sequence
from functools import cache

from rcnn.data.naming import names_for
from rcnn.data.reader import WHOLE_SET, Reader, some
from rcnn.errors import RcnnError


def _named(role: str, available: Sequence[str]) -> str | None:
    return role if role in available else min(names_for(role, available), key=len, default=None)


def usual_splits(available: Sequence[str]) -> tuple[str | None, str | None, str | None]:
    """Say which of a data set's splits are meant for training, validation and testing, by their names alone."""
    train, val, test, trainval = (_named(role, available) for role in ("train", "val", "test", "trainval"))
    if trainval and (test or not (train and val)):
        return trainval, None, test
    if train is None:
        return WHOLE_SET if WHOLE_SET in available else None, None, None
    return (train, val, test) if test else (train, None, val)


def choose_splits(
    reader: Reader, train: str | None, val: str | None, test: str | None
) -> tuple[str, str | None, str | None]:
    """Complete the user's choice of splits. A split that stays None is held out of the training images.

    Splits are compared by their images, not by their names, so none that is chosen here is part of another.
    """
    available = reader.split_names()
    if unknown := [name for name in (train, val, test) if name and name not in available]:
        raise RcnnError(f"there is no split {unknown[0]!r}; choose from {some(available, 12)}")
    if val and val == test:
        raise RcnnError("data.val_split and data.test_split must differ: thresholds are chosen on the first")
    members = cache(reader.members)
    usual_train, usual_val, usual_test = usual_splits(available)
    meant = {usual_train, _named("train", available), _named("val", available), usual_test}

    def overlap(first: str, second: str) -> bool:
        shared = len(members(first) & members(second))
        if first != second and {first, second} <= meant:
            # A few strays do not undo the splits that the data set's makers meant. They are reported as leaks.
            return shared > min(len(members(first)), len(members(second))) / 2
        return first == second or shared > 0

    def first_apart(candidates: Sequence[str | None], chosen: Sequence[str | None]) -> str | None:
        for name in dict.fromkeys(filter(None, candidates)):
            clash = next((other for other in chosen if other and overlap(name, other)), None)
            if clash is None:
                return name
            if clash != name:
                reader.notes.append(f"the split {name!r} is not used as such, as it shares images with {clash!r}")
        return None

    train_was_named = train is not None
    train = train or first_apart([usual_train, _named("train", available)], [val, test])
    if train is None:
        held_out = " and ".join(repr(name) for name in (val, test) if name)
        apart = f", apart from {held_out}" if held_out else ""
        raise RcnnError(f"set data.train_split to one of {some(available, 12)}{apart}")
    if train != WHOLE_SET:
        test = test or first_apart([usual_test, usual_val], [train, val])
        if not train_was_named:
            val = val or first_apart([usual_val], [train, test])
    return train, val, test
