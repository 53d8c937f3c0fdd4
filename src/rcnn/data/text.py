"""Reading annotation files within limits, with errors that name the file."""

from pathlib import Path
from typing import Any, TypeVar

import yaml
from lxml import etree
from pydantic import TypeAdapter, ValidationError

from rcnn.errors import RcnnError

T = TypeVar("T")

MAX_LABEL_BYTES = 16 << 20
"""This limit is for a file about one image, a list of images or a YAML file."""
MAX_TABLE_BYTES = 512 << 20
"""This limit is for a file that holds the boxes of a whole split."""


def read_bytes(path: Path, limit: int = MAX_LABEL_BYTES) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise RcnnError(f"{path}: larger than the limit of {limit >> 20} MB")
        return path.read_bytes()
    except OSError as error:
        raise RcnnError(f"{path}: {error.strerror}") from error


def read_text(path: Path, limit: int = MAX_LABEL_BYTES) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RcnnError(f"{path}: not UTF-8 text (at byte {error.start}); save it as UTF-8") from error


def read_start(path: Path) -> str:
    """Give enough of a file to tell its format by. Faults are left for whoever reads it in full."""
    try:
        with path.open(encoding="utf-8-sig", errors="ignore") as stream:
            return stream.read(1 << 16).replace("\0", "")  # so that the ASCII in UTF-16 shows
    except OSError:
        return ""


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the lines that are not blank, stripped, with their numbers."""
    lines = enumerate(map(str.strip, read_text(path).splitlines()), start=1)
    return [(number, line) for number, line in lines if line]


def read_xml(path: Path, limit: int = MAX_LABEL_BYTES) -> Any:
    """Return the root element. lxml refuses external entities, entity bombs and nesting deeper than 256."""
    try:
        return etree.fromstring(read_bytes(path, limit).lstrip(), etree.XMLParser(remove_comments=True))
    except etree.XMLSyntaxError as error:
        raise RcnnError(f"{path}: not well-formed XML ({error.msg})") from error


def read_json(path: Path, schema: type[T]) -> T:
    try:
        return TypeAdapter(schema).validate_json(read_text(path, MAX_TABLE_BYTES))
    except ValidationError as error:
        raise invalid(path, error) from error


def read_yaml(path: Path, schema: type[T]) -> T:
    """Scalars stay text until the schema converts them, so a class called `no` is not False."""
    try:
        return TypeAdapter(schema).validate_python(yaml.load(read_text(path), yaml.BaseLoader) or {})
    except yaml.YAMLError as error:
        raise RcnnError(f"{path}: not valid YAML ({' '.join(str(error).split())})") from error
    except RecursionError:
        raise RcnnError(f"{path}: nested too deeply") from None
    except ValidationError as error:
        raise invalid(path, error) from None


def invalid(path: Path, error: ValidationError) -> RcnnError:
    faults = error.errors(include_input=False, include_url=False)
    shown = [": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"]])) for fault in faults[:10]]
    more = f"; and {len(faults) - len(shown)} more" if len(faults) > len(shown) else ""
    return RcnnError(f"{path}: {'; '.join(shown)}{more}")


def number(text: str | None, where: str) -> float:
    try:
        value = float(text or "")
    except ValueError:
        value = float("nan")
    if not abs(value) < 1e9:
        hint = "; write decimals with a point" if text and "," in text else ""
        raise RcnnError(f"{where}: expected a number, found {(text or '').strip()[:40]!r}{hint}")
    return value
