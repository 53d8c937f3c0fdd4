"""Which pixels a cell of a trunk's map can see."""

from bisect import bisect_left

import torch
from torch import nn


@torch.no_grad()
def receptive_field(trunk: nn.Module, side: int, row: int, column: int) -> tuple[int, int, int, int]:
    """Return the xyxy box in a `side` × `side` input on which that cell of the trunk's map depends.

    A NaN spreads to every output that reads it, whatever the weights and through any kind of layer. So each
    edge of the box is where a growing band of NaNs first reaches the cell.
    """
    device = next(trunk.parameters()).device

    def clear_margin(axis: int, from_end: bool) -> int:
        def reaches_cell(width: int) -> bool:
            probe = torch.zeros(1, 3, side, side, device=device)
            probe.narrow(axis, side - width if from_end else 0, width).fill_(torch.nan)
            return bool(trunk(probe)[0, :, row, column].isnan().any())

        if reaches_cell(1):  # as in any transformer, where the search would take long
            return 0
        return bisect_left(range(1, side + 1), True, key=reaches_cell)

    return (
        clear_margin(3, False),
        clear_margin(2, False),
        side - clear_margin(3, True),
        side - clear_margin(2, True),
    )
