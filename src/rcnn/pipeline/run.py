"""One run, from labelled images to a detector and its scores."""

from rcnn.data.records import Dataset
from rcnn.pipeline.assessment import assess
from rcnn.pipeline.fitting import fit_parts
from rcnn.pipeline.job import Job, OwnParts
from rcnn.pipeline.mask_assessment import add_mask_head
from rcnn.pipeline.masking import train_mask_head
from rcnn.pipeline.proposing import of_whole_images, report_recall
from rcnn.pipeline.result import Run
from rcnn.pipeline.settings import Method
from rcnn.pipeline.start import Start


def train_detector(job: Job, method: Method, dataset: Dataset, parts: OwnParts, start: Start) -> Run:
    """Run the method. Every rank calls this, and each step takes from the cache whatever it finds there."""
    # Choose the scale. From here on, the networks learn from `data`: the images, or tiles and augmented views of them.
    method, views = start.method(method, dataset), start.views(method, dataset)
    data, encoder = views.dataset, start.encoder(method, dataset, views, job)

    # Propose regions, fine-tune the network on them, and fit the linear models. Then learn to refine the boxes.
    fitted = fit_parts(job, method, data, encoder, parts, start)
    by_image, store = of_whole_images(views, fitted.proposals), fitted.store
    recalls = report_recall(job, dataset, by_image)

    # Calibrate the detector on the validation images, and score it with and without the stages that move boxes.
    with job.timed("evaluation"):
        detector, outcomes, unrefined = assess(fitted, views, dataset, method)
    trained_on = set(detector.images["train"])
    detector.images["train"] += [image for image in start.learned_images if image not in trained_on]

    # Masks are drawn in the final boxes, and change nothing that comes before them.
    mask_scores = {}
    if method.masks == "head":
        head = train_mask_head(job, method, dataset, views.tiling, store.sources, start)
        with job.timed("mask_evaluation"):
            mask_scores = add_mask_head(detector, head, store, views, dataset)
    return Run(
        detector,
        job.folder,
        dataset,
        by_image,
        outcomes,
        unrefined,
        recalls,
        fitted.mining,
        job.seconds,
        mask_scores,
        data.splits["train"],
    )
