"""Mining and fitting the SVMs of the run that the overrides give, with both solvers and by the released schedule."""

from collections import defaultdict
from dataclasses import replace

import torch
import typer
from common import print_ratio, timed
from sklearn.svm import LinearSVC

from rcnn.cache.entries import Cache
from rcnn.cache.sources import Sources
from rcnn.cli.launch import compose
from rcnn.cli.train import run
from rcnn.model.packing import unpack
from rcnn.pipeline.encoding import STORES
from rcnn.pipeline.linear import CachedTrainingImages
from rcnn.solvers import hinge, svm


def original_schedule(images, class_count: int, settings) -> tuple[torch.Tensor, torch.Tensor]:
    """One pass. Fit on the first image's negatives, again after each 2,000 additions, and at the end."""
    packed, labels, scale = svm.start_of(images, settings.feature_norm)
    positives = [unpack(*packed)[labels == label] * scale for label in range(class_count)]
    weight, bias = torch.zeros(class_count, positives[0].shape[1]), torch.zeros(class_count)
    pools, added = defaultdict(list), [0] * class_count
    for image in range(len(images)):
        features = unpack(*images.features(image))
        hard = images.negatives(image) & (features @ weight.T + bias > settings.hard_above)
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


def objective(images, weight: torch.Tensor, bias: torch.Tensor, settings) -> float:
    """Summed over the classes, on all negatives."""
    packed, labels, scale = svm.start_of(images, settings.feature_norm)
    loss = 2 * (1 - (unpack(*packed) * weight[labels]).sum(dim=1) - bias[labels]).clamp(min=0).sum()
    for image in range(len(images)):
        loss += (unpack(*images.features(image)) @ weight.T + bias + 1)[images.negatives(image)].clamp(min=0).sum()
    return float(((weight / scale).square().sum() + (bias / 10).square().sum()) / 2 + settings.c * loss)


def main(overrides: list[str]) -> None:
    config = compose(overrides)
    finished, settings = run(config), config.svm
    (encode, *_), encoder, dataset = finished.detector.stages, finished.detector.encoder, finished.dataset
    sources = Sources(Cache(config.cache_dir), encoder)
    store = STORES[type(encoder)](sources, finished.proposals, encode.layer, config.bbox.min_iou)
    images = CachedTrainingImages(store, dataset.splits["train"], len(dataset.classes), settings.negative_iou)
    fits = {
        solver: timed(svm.fit_svms, images, images.class_count, replace(settings, solver=solver), lambda progress: None)
        for solver in hinge.SOLVERS
    }
    fits["the original"] = timed(original_schedule, images, images.class_count, settings)
    for name, (_, model) in fits.items():
        print(f"{name}: objective {objective(images, *model, settings):.3f}")
    print_ratio({name: seconds for name, (seconds, _) in fits.items()})


if __name__ == "__main__":
    typer.run(main)
