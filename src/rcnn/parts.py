"""What a detector is made of: parts that can describe themselves for the detector file."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import TypeAdapter
from torch import Tensor, nn

Maps = dict[str, Tensor]
"""Maps are an encoder's view of an image.

Each map is `[H, W, C]` at a resolution of its own, and covers the whole image.

"image" is the uint8 image itself, and "pixels" is that image at the encoder's working size. With `regions=shared`,
"trunk" is the backbone's feature map.
"""


@dataclass(eq=False, repr=False)
class Part(nn.Module):
    """A part is a module whose dataclass fields are its settings. It makes its tensors in `__post_init__`.

    The detector file holds a part's `kind`, its settings, its tensors and any inner `parts`, and so names no code.
    """

    kind: ClassVar[str]

    def __post_init__(self) -> None:
        super().__init__()
        self.parts = nn.ModuleList()

    def settings(self) -> dict[str, Any]:
        return TypeAdapter(type(self)).dump_python(self, mode="json")

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """Build a part that is ready for its stored tensors."""
        return TypeAdapter(cls).validate_python(settings)
