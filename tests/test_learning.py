"""Every recipe and switch learns a set that can be learned, and saves the very detector that it scored."""

import numpy as np
import pytest
from helpers import assert_saved_as_scored, train

SHARED = "regions=shared image_size=256 finetune.lr=0.003 finetune.steps=80"
FAST = "experiment=fast backbone.stages=[1] image_size=140 views.count=100 views.side=112"
SHORT = "proposer_training.steps=100 refiner_training.steps=150 refiner.width=16"


def test_the_method_finds_the_blocks_and_regression_makes_their_boxes_tight(blocks, learns, tmp_path):
    result = train(tmp_path / "run", "evaluation.metric=coco", base=learns)
    assert result["coco"]["ap50"] > 0.97 and result["coco"]["ap75"] > 0.9
    assert result["map"] > result["map_without_regression"] + 0.2
    assert_saved_as_scored(tmp_path / "run", blocks)


@pytest.mark.parametrize(
    "overrides",
    [
        "finetune.steps=0 warp=isotropic proposals=single",
        "mean=region svm.solver=sklearn",
        "classifier=softmax bbox.enabled=false finetune.soft_labels=0.1",
        "svm.layer=fc6 backbone.neck_width=32 postprocess.refine_first=false",
        f"{SHARED} postprocess.vote_iou=0.5 postprocess.second_pass=20 bbox.shared_lambda=100",
        "regions=shared image_size=256 finetune.steps=0 warp=isotropic_context",
        "regions=shared image_size=128 finetune.train_trunk=true finetune.images_per_batch=2",
        f"{FAST} {SHORT} precision=float32 bbox.enabled=true postprocess.second_pass=5",
        f"{FAST} proposals=fast refine=none postprocess.vote_iou=0.5 finetune.steps=80",
        f"proposals=learned proposals.width=32 refine=edges {SHORT}",
    ],
)
def test_each_variant_learns_and_saves_the_detector_that_it_scored(blocks, learns, tmp_path, overrides):
    result = train(tmp_path / "run", *overrides.split(), base=learns)
    assert result["map"] > 0.9 and result["map"] == pytest.approx(np.mean(list(result["ap"].values())))
    assert_saved_as_scored(tmp_path / "run", blocks)
