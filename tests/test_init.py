"""Starting from an earlier run."""

import json
from pathlib import Path

import pytest
import torch
from blocks import write_blocks
from helpers import TINY, cached, metrics, rcnn, train

from rcnn import Detector
from rcnn.data.formats import open_data
from rcnn.data.splits import Splits, load_splits
from rcnn.data.views import read_views
from rcnn.errors import RcnnError
from rcnn.pipeline.start import EarlierRun
from rcnn.proposals.learned import LearnedProposer


def test_with_more_images_only_those_are_encoded(learned_run, learned_parts, cache_dir):
    write_blocks(Path("data"), train=44, valid=8, test=12)  # the earlier run's images, and four more
    labels = Path("data/train/_annotations.coco.json")
    document = json.loads(labels.read_text())
    del document["annotations"][0]  # which would move the views that are drawn around this image's objects
    labels.write_text(json.dumps(document))
    maps = cached(cache_dir, "maps")

    figures = train(Path("run"), "data.root=data", f"init={learned_run}", base=learned_parts)
    before, after = (read_views(run / "views.json") for run in (learned_run, Path("run")))
    new_images = after.keys() - before.keys()
    assert len(new_images) == 4 and before.items() <= after.items()
    assert len(cached(cache_dir, "maps").keys() - maps.keys()) == sum(len(after[image]) for image in new_images)
    assert figures["coco"]["ap"] > metrics(learned_run)["coco"]["ap"] - 0.05


def test_classes_are_matched_by_name_and_a_new_one_starts_fresh(learned_run):
    earlier = Detector.load(learned_run)
    old = earlier.proposer
    new = LearnedProposer(old.rules, old.channels, 2, old.limit)
    fresh = new.outputs[0].weight[4].clone()
    EarlierRun(learned_run, earlier).give_weights(new, ["purple", "Blue"])
    assert torch.equal(new.narrow.weight, old.narrow.weight) and torch.equal(new.outputs[0].weight[4], fresh)
    assert torch.equal(
        new.outputs[0].weight[[0, 3, 5]], old.outputs[0].weight[[0, 3, 4 + earlier.classes.index("blue")]]
    )


def test_learned_images_are_never_held_out():
    write_blocks(Path("whole"), images=30)
    first = load_splits(open_data("whole"), Splits())
    learned = {record.digest for record in first.splits["train"]}
    second = load_splits(open_data("whole"), Splits(split_seed=1), learned=learned)
    assert len(second.splits["test"]) == 6 and learned <= {record.digest for record in second.splits["train"]}

    write_blocks(Path("divided"), test=30, train=10)  # its test split is the first data set
    third = load_splits(open_data("divided"), Splits(), learned=learned)
    assert len(third.splits["test"]) == 30 - len(learned) and any("was trained on" in note for note in third.notes)
    with pytest.raises(RcnnError, match="too few images are new"):
        load_splits(open_data("whole"), Splits(), learned={r.digest for own in first.splits.values() for r in own})


def test_a_run_on_crops_goes_on_with_other_classes_and_remembers_what_it_learned(run_dir, detector):
    train(Path("run"), f"init={run_dir}", f"data.classes=[{detector.classes[-1]}]", "data.train_images=8")
    later = Detector.load("run")
    assert later.classes == detector.classes[-1:] and later.encoder.encoding == detector.encoder.encoding
    assert set(later.images["train"]) >= set(detector.images["train"])
    assert set(later.images["train"]).isdisjoint(later.images["test"] + later.images["val"])


@pytest.mark.parametrize(
    ("override", "message"),
    [("regions=shared", "regions is shared, but was crop"), ("padding=8", "init keeps"), ("data.folds=3", "combined")],
)
def test_what_init_cannot_follow_is_refused(run_dir, override, message, capsys):
    assert rcnn("train", *TINY, f"init={run_dir}", override) == 1
    assert message in capsys.readouterr().err and not Path("runs").exists()
