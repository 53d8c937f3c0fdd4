"""Turning what people, sweep agents and programs write into overrides that Hydra reads as they were meant."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from rcnn.errors import RcnnError
from rcnn.pipeline.run_folder import flat

_PATH_KEYS = ("root", "_dir", "weights", "path", "init")
_QUOTED = re.compile(r"""'.*'|".*\"""")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def normalise(arguments: Sequence[str]) -> list[str]:
    """Mend each override. `data.root` with no choice of `data` means that the format is to be recognised."""
    overrides, keys = list(map(_mended, arguments)), set(map(key_of, arguments))
    return ["data=auto", *overrides] if "data.root" in keys and "data" not in keys else overrides


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.double).with_quotes()


def _parses(argument: str) -> bool:
    try:
        OverridesParser.create().parse_override(argument)
    except HydraException:
        return False
    return True


def _mended(argument: str) -> str:
    key, _, value = argument.partition("=")
    if not value or key.startswith("-") or (_QUOTED.fullmatch(value) and _parses(argument)):
        return argument
    if value in ("None", "null"):
        return f"{key}=null"
    is_number = re.fullmatch(r"[\d._e+-]+", value)  # a folder called 007 is not the number 7
    if key.endswith("data.group") or (key.endswith(_PATH_KEYS) and (is_number or os.path.exists(value))):  # noqa: PTH110
        return f"{key}={_quoted(value)}"
    if _parses(argument):
        return argument
    if value.startswith("[") and not key.endswith(_PATH_KEYS):
        # Each name that is not in quotes gets them, as Hydra takes few characters bare.
        names = re.sub(r"""'[^']*'|"[^"]*"|[^\s,\[\]](?:[^,\[\]]*[^\s,\[\]])?""", _quoted_match, value)
        mended = f"{key}={names}"
    else:
        mended = f"{key}={_quoted(value)}"
    if not _parses(mended):
        raise RcnnError(
            f"cannot read the override {argument}. If it has spaces, put all of it in quotes for the shell, "
            "as in 'data.classes=[hard hat,vest]'"
        )
    return mended


def _quoted_match(match: re.Match[str]) -> str:
    return match[0] if _QUOTED.fullmatch(match[0]) else _quoted(match[0])


def as_overrides(settings: Mapping[str, Any]) -> list[str]:
    """Write keyword arguments as overrides: `finetune={"steps": 9}` gives `++finetune.steps=9`."""
    return [f"{'++' if '.' in key else ''}{key}={_literal(value)}" for key, value in flat(settings).items()]


def _literal(value: Any) -> str:
    if isinstance(value, str | Path):
        return _quoted(str(value))
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_literal, value))}]"
    return "null" if value is None else str(value)
