"""Muon (Jordan et al., 2024): momentum whose update to each weight matrix is made orthogonal.

Small networks that start from random weights learn several times quicker with it than with AdamW. torch's own Muon
takes no convolutions, needs a second optimiser for the rest, and computes in bfloat16, which is slow on most CPUs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_MIN_OUTPUTS = 16
_MOMENTUM = 0.9


def orthogonalise(matrix: Tensor) -> Tensor:
    """Move each of a matrix's singular values near 1, by four steps of a Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(4):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix


def hidden_matrices(network: nn.Module) -> set[Tensor]:
    """Return the weights of the linear layers and convolutions, less the narrow ones and those named `outputs`."""
    layers = ((name, layer) for name, layer in network.named_modules() if "outputs" not in name.split("."))
    weights = (layer.weight for _, layer in layers if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d))
    return {weight for weight in weights if len(weight) >= _MIN_OUTPUTS}


class Muon(torch.optim.AdamW):
    """Muon moves the `matrices`, by steps as large as AdamW's would be, and AdamW moves the other parameters."""

    def __init__(self, groups: Any, matrices: set[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(groups, lr, betas=(0.9, 0.98), weight_decay=weight_decay, fused=True)
        self.matrices = matrices

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight in self.matrices and weight.grad is not None:
                    self._move(weight, weight.grad, group["lr"], group["weight_decay"])
                    weight.grad = None  # so that AdamW passes over it
        super().step()
        return loss

    @torch.no_grad()
    def _move(self, weight: Tensor, gradient: Tensor, lr: float, weight_decay: float) -> None:
        if not self.state[weight]:
            self.state[weight].update(step=torch.zeros(()), average=torch.zeros_like(weight))  # AdamW wants a step
        average = self.state[weight]["average"].lerp_(gradient, 1 - _MOMENTUM)
        update = orthogonalise(gradient.lerp(average, _MOMENTUM).flatten(1))
        weight.mul_(1 - lr * weight_decay).add_(
            update.reshape(weight.shape), alpha=-lr * 0.2 * max(update.shape) ** 0.5
        )
