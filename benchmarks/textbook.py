"""The baseline: OpenCV's fast selective search, `cv2.resize` to 227 px, and AlexNet in batches of 128."""

from pathlib import Path

import cv2
import numpy as np
import torch
import torchvision

from rcnn.proposals.opencv import opencv_search


class Textbook:
    """With random weights, which take as long as trained ones."""

    def __init__(self) -> None:
        self.network = torchvision.models.alexnet(num_classes=20).eval()

    def propose(self, path: Path) -> tuple[np.ndarray, np.ndarray]:
        image = cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)
        return image, opencv_search(image)

    @torch.no_grad()
    def __call__(self, path: Path, limit: int = 2000) -> list[torch.Tensor]:
        image, boxes = self.propose(path)
        boxes, scores = boxes[:limit], []
        for start in range(0, len(boxes), 128):
            crops = [cv2.resize(image[y1:y2, x1:x2], (227, 227)) for x1, y1, x2, y2 in boxes[start : start + 128]]
            batch = torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2).contiguous()
            scores.append(self.network((batch / 255 - 0.45) / 0.225))
        corners = torch.from_numpy(boxes).float()
        return [corners[torchvision.ops.nms(corners, column, 0.3)] for column in torch.cat(scores).T]
