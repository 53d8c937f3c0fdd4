"""A callback, a loss and a proposer that live outside the package. Run it with: python examples/own_parts.py

Any arguments are further overrides. docs/architecture.md explains each part.
"""

import sys

import pytorch_lightning as pl
import torch
import torch.nn.functional as F

import rcnn


class GradientNorm(pl.Callback):
    """Log the norm of the last layer's gradient in every step."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.log("train/gradient_norm", module.classifier.weight.grad.norm())


class FocalLoss(torch.nn.Module):
    """Give less weight to the regions that the network already classifies well."""

    def __init__(self, gamma):
        super().__init__()
        self.gamma = gamma

    def forward(self, logits, labels):
        losses = F.cross_entropy(logits, labels, reduction="none")
        return ((1 - (-losses).exp()) ** self.gamma * losses).mean()


class SlidingWindows(rcnn.Proposer):
    """Propose squares of a few sizes, each moved over the image in steps of a third of its side."""

    reads_maps = False

    def __init__(self, sides=(32, 48, 72)):
        super().__init__()
        self.sides = sides

    def forward(self, image, maps):
        height, width, _ = image.shape
        boxes = []
        for side in self.sides:
            xs, ys = (torch.arange(0, max(length - side, 0) + 1, side / 3) for length in (width, height))
            corners = torch.cartesian_prod(xs, ys)
            boxes.append(torch.cat([corners, corners + side], dim=1))
        return rcnn.Regions(torch.cat(boxes).to(image.device))


if __name__ == "__main__":
    run = rcnn.train(
        "+callbacks.gradients._target_=own_parts.GradientNorm",
        "finetune.loss._target_=own_parts.FocalLoss",
        "+finetune.loss.gamma=1",
        "proposals._target_=own_parts.SlidingWindows",
        *sys.argv[1:],
    )
    print(run)
    detector = rcnn.Detector.load(run.run_dir, proposer=SlidingWindows())
    print(len(detector(run.dataset.splits["test"][0].file)["boxes"]), "objects in the first test image")
