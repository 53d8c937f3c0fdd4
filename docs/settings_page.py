"""Write the tables of settings.md from the settings' own declarations: python docs/settings_page.py"""

import ast
import inspect
from dataclasses import is_dataclass
from itertools import pairwise
from pathlib import Path
from typing import get_type_hints

from pydantic import BaseModel, TypeAdapter

from rcnn.cli.launch import compose
from rcnn.config.schema import RunConfig, as_plain
from rcnn.config.targets import BUILT_IN

PAGE = Path(__file__).with_name("settings.md")
MARK = "<!-- settings_page.py writes all that follows. -->\n"
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
TYPES = {"boolean": "true, false", "string": "text", "array": "list", "object": "group"}


def meanings(settings: type) -> dict[str, str]:
    """Return the docstring under each field of a class and of its bases."""
    found = {}
    for base in reversed(settings.__mro__):
        if base.__module__.startswith("rcnn."):
            (definition,) = ast.parse(inspect.getsource(base)).body
            for field, after in pairwise(definition.body):
                if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                    found[field.target.id] = " ".join(after.value.value.split())
    return {name: meaning for name, meaning in found.items() if name in inspect.signature(settings).parameters}


def values_of(field: dict) -> str:
    if "anyOf" in field:
        return " or ".join(values_of(choice) for choice in field["anyOf"])
    if "const" in field:
        return field["const"]
    if "enum" in field:
        return ", ".join(field["enum"])
    bounds = ", ".join(f"{sign} {field[key]:g}" for key, sign in BOUNDS.items() if key in field)
    return f"{TYPES.get(field['type'], field['type'])} {bounds}".strip()


def table(title: str, settings: type, defaults: dict) -> str:
    lines = [f"\n## {title}\n", "| setting | default | values | meaning |", "|---|---|---|---|"]
    types = get_type_hints(settings, include_extras=True)
    for name, meaning in meanings(settings).items():
        default = defaults.get(name, getattr(settings, name, ""))
        shown = "" if name in ("cache_dir", "similar") or isinstance(default, dict) else str(default)
        shown = {"None": "null", "True": "true", "False": "false"}.get(shown, shown)
        lines.append(f"| `{name}` | {shown} | {values_of(TypeAdapter(types[name]).json_schema())} | {meaning} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    defaults = as_plain(compose([]))
    tables = [table("The top level", RunConfig, defaults)]
    for name, group in get_type_hints(RunConfig).items():
        if is_dataclass(group) or (inspect.isclass(group) and issubclass(group, BaseModel)):
            tables.append(table(f"`{name}.`", group, defaults[name]))
    for name, classes in BUILT_IN.items():
        for kind in classes:
            own = defaults[name] if defaults[name]["_target_"].endswith(f".{kind.__name__}") else {}
            tables.append(table(f"`{name}.` for {kind.__name__}", kind, own))
    return PAGE.read_text("utf-8").partition(MARK)[0] + MARK + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
