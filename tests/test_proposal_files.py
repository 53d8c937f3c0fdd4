import json

import numpy as np
import pytest
from helpers import TINY, rcnn, train, write

from rcnn import RcnnError, selective_search
from rcnn.proposals.stored import ProposalsFile, StoredProposals

FROM_FILE = "proposals=file", "proposals.path=p.npz", "finetune.steps=0"


@pytest.fixture(scope="module")
def searched(shapes):
    return {path.stem: selective_search(path, "single") for path in shapes.glob("JPEGImages/*")}


def test_boxes_are_clipped_and_each_image_needs_some(tmp_path):
    boxes, image = [[-3, 1, 5, 6], [2, 2, 2, 9], [1, 1, 30, 9]], tmp_path / "a.jpg"
    np.savez("p.npz", a=boxes)
    for path in (write(tmp_path / "p.json", json.dumps({"a": boxes})), "p.npz"):
        assert StoredProposals(ProposalsFile(path), [image]).of(image, (20, 10)).tolist() == [
            [0, 1, 5, 6],
            [1, 1, 20, 9],
        ]
        with pytest.raises(RcnnError, match=r"no boxes for .*b\.jpg"):
            StoredProposals(ProposalsFile(path), [tmp_path / "b.jpg"])


def test_relative_paths_tell_images_of_one_stem_apart(tmp_path):
    images = [tmp_path / "train/img0.jpg", tmp_path / "test/img0.jpg"]
    write(tmp_path / "p.json", json.dumps({"train/img0": [[0, 0, 1, 1]], "test\\img0.jpg": [[0, 0, 2, 2]]}))
    stored = StoredProposals(ProposalsFile("p.json"), images)
    assert [stored.of(image, (9, 9))[0, 2] for image in images] == [1, 2]
    write(tmp_path / "p.json", json.dumps({"img0": [[0, 0, 1, 1]]}))
    with pytest.raises(RcnnError, match=r"img0 could be .*train.* or .*test"):
        StoredProposals(ProposalsFile("p.json"), images)


def test_a_run_on_a_file_prints_its_recall_and_its_detector_asks_for_boxes(searched, shapes, tmp_path, capsys):
    np.savez("p.npz", **searched)
    result = train(tmp_path / "run", *FROM_FILE)
    assert result["proposal_recall"] > 0.7
    assert f"{result['proposal_recall']:.3f} of the test objects" in capsys.readouterr().out
    photo = shapes / "JPEGImages/test0000.jpg"
    assert (rcnn("detect", "run", photo), rcnn("detect", "run", photo, "--proposals", "p.npz")) == (1, 0)
    np.savez("swapped.npz", **{stem: boxes[:, [1, 0, 3, 2]] for stem, boxes in searched.items()})
    assert rcnn("detect", "run", photo, "--proposals", "swapped.npz") == 1
    assert "y before x" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda boxes: boxes[:, [1, 0, 3, 2]] + [1, 1, 0, 0], "y before x"),
        (lambda boxes: boxes + np.array([1, 1, 0, 0]), "1-based"),
        (lambda boxes: np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]), "x, y, width, height"),
        (lambda boxes: boxes / 256, "cannot be these images'"),
        (lambda boxes: boxes * 2, "cannot be these images'"),
    ],
)
def test_a_file_in_another_convention_is_refused(searched, convert, cause, capsys):
    np.savez("p.npz", **{stem: convert(boxes) for stem, boxes in searched.items()})
    assert rcnn("train", *TINY, *FROM_FILE) == 1
    assert cause in capsys.readouterr().err
