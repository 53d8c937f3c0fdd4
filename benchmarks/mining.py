"""Mining and fitting the SVMs of the run that the overrides give, against the released code's schedule."""

from collections import defaultdict

import numpy as np
import torch
import typer
from common import print_ratio, timed
from sklearn.svm import LinearSVC

from rcnn.cli.launch import compose
from rcnn.cli.train import run
from rcnn.training import svm
from rcnn.training.stages import CachedTrainingImages


def original_schedule(images, class_count: int, settings, scale: float, positives) -> tuple[torch.Tensor, torch.Tensor]:
    """One pass. Fit on the first image's negatives, and again after each 2,000 additions and at the end."""
    weight, bias = torch.zeros(class_count, positives[0].shape[1]), torch.zeros(class_count)
    pools, added = defaultdict(list), [0] * class_count
    for image in range(len(images)):
        features, is_negative = images.candidates(image)
        hard = is_negative & (features @ weight.T + bias > settings.hard_above)
        for label in range(class_count):
            pools[label].append(features[hard[:, label]] * scale)
            added[label] += len(pools[label][-1])
            if added[label] and (added[label] > 2000 or image in (0, len(images) - 1)):
                negatives = torch.cat(pools[label])
                model = LinearSVC(C=settings.c, loss="hinge", class_weight={1: 2}, intercept_scaling=10, tol=0.01)
                model.fit(torch.cat([positives[label], negatives]), [1] * len(positives[label]) + [0] * len(negatives))
                weight[label], bias[label] = torch.from_numpy(model.coef_[0] * scale), model.intercept_[0]
                pools[label] = [negatives[negatives @ weight[label] / scale + bias[label] >= settings.evict_below]]
                added[label] = 0
    return weight, bias


def main(overrides: list[str]) -> None:
    experiment = run(compose(overrides))
    images, settings = CachedTrainingImages(experiment), experiment.svm
    features, labels, norms = zip(*map(images.positives, range(len(images))), strict=True)
    scale, classes = settings.feature_norm / float(np.mean(norms)), range(images.class_count)
    positives = [torch.cat(features)[torch.cat(labels) == label] * scale for label in classes]
    fits = {
        "rcnn": timed(svm.fit_svms, images, len(classes), settings, lambda progress: None),
        "the original": timed(original_schedule, images, len(classes), settings, scale, positives),
    }
    for name, (_, (weight, bias)) in fits.items():
        w, b = weight.numpy() / scale, bias.tolist()
        total = sum(svm.objective(w[c], b[c], positives[c].numpy(), w[:0], settings) for c in classes)
        for features, is_negative in map(images.candidates, range(len(images))):
            total += settings.c * float(((features @ weight.T + bias + 1).clamp(min=0) * is_negative).sum())
        print(f"{name}: objective {total:.3f} over all negatives")
    print_ratio({name: seconds for name, (seconds, _) in fits.items()})


if __name__ == "__main__":
    typer.run(main)
