"""The error that users are meant to read."""

import sys
from collections.abc import Sequence


class RcnnError(ValueError):
    """This is a fault in the input, the settings or the machine. Commands print it with no traceback."""


def refuse(problems: Sequence[str], subject: str) -> None:
    """Raise one error that lists every problem, if there are any."""
    if problems:
        count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
        raise RcnnError("\n  ".join([f"{count} in {subject}:", *problems]))


def complain(error: Exception) -> int:
    """Print an error as the commands do, and give their exit code."""
    print(f"error: {error}", file=sys.stderr)
    return 1
