"""Which of a data set's own splits are used for training, validation and testing."""

from collections.abc import Sequence

from rcnn.data.reader import WHOLE_SET, Reader, some
from rcnn.errors import RcnnError


def usual_splits(available: Sequence[str]) -> tuple[str | None, str | None, str | None]:
    """Which of a data set's splits are meant for training, validation and testing."""

    def named(prefix: str) -> str | None:
        matches = [name for name in available if name.lower().startswith(prefix) and name != "trainval"]
        return min(matches, key=len, default=None)

    train, val, test = named("train"), named("val"), named("test")
    if "trainval" in available and (test or not (train and val)):
        return "trainval", None, test
    if train is None:
        return WHOLE_SET if WHOLE_SET in available else None, None, None
    return (train, val, test) if test else (train, None, val)


def choose_splits(
    reader: Reader, train: str | None, val: str | None, test: str | None
) -> tuple[str, str | None, str | None]:
    """Complete the user's choice of splits. A split that stays None is held out of the training images."""
    usual_train, usual_val, usual_test = usual_splits(reader.split_names())
    if train is None:
        train = "train" if val and usual_train == "trainval" else usual_train
        val = val or (usual_val if usual_val != test else None)
    if train is None:
        raise RcnnError(f"set data.train_split to one of {some(reader.split_names(), 12)}")
    if test is None and train != WHOLE_SET and usual_test not in (train, val):
        test = usual_test
    if val and val == test:
        raise RcnnError("data.val_split and data.test_split must differ: thresholds are chosen on the first")
    return train, val, test
