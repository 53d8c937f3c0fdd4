"""The ranges that settings are declared with. Pydantic checks them."""

from collections.abc import Collection
from typing import Annotated

from pydantic import AfterValidator, Field

Fraction = Annotated[float, Field(ge=0, le=1)]
ProperFraction = Annotated[float, Field(gt=0, lt=1)]
Overlap = Annotated[float, Field(gt=0, le=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Side = Annotated[int, Field(ge=16, le=4096)]


def one_of(choices: Collection[str]) -> AfterValidator:
    """Allow the names that a table has when the setting is checked, so that users can add to the table."""

    def check(name: str) -> str:
        if name not in choices:
            raise ValueError(f"choose from {', '.join(choices)}")
        return name

    return AfterValidator(check)
