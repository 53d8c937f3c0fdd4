from dataclasses import asdict

import pytest
import yaml
from helpers import REPO, TINY, rcnn, sweep_points

from rcnn.cli.launch import compose
from rcnn.training.run_folder import fingerprint

CONF = REPO / "conf"
NEEDED = {"data=voc": "data.root", "data=coco": "data.root", "data=yolo": "data.root"}
NEEDED |= {"backbone=timm": "backbone.name", "proposals=file": "proposals.path"}
CHOICES = [f"{path.parent.name}={path.stem}" for path in sorted(CONF.glob("*/*.yaml")) if path.parent.name != "sweep"]


@pytest.mark.parametrize("choice", CHOICES)
def test_every_choice_composes_to_a_valid_config(choice):
    config = compose([choice, *([f"{NEEDED[choice]}=x"] if choice in NEEDED else [])])
    batch = {"experiment=fast": 256, "experiment=best": 384}.get(choice, 128)
    assert config.finetune.positives + config.finetune.negatives == batch
    assert config.finetune.negatives == 3 * config.finetune.positives


@pytest.mark.parametrize("path", sorted(CONF.glob("sweep/*.yaml")), ids=lambda path: path.stem)
def test_every_point_of_a_sweep_is_valid_and_is_judged_on_validation(path):
    points = sweep_points(path)
    assert len({fingerprint(asdict(compose(point))) for point in points}) == len(points) > 1
    assert yaml.safe_load(path.read_text())["metric"]["name"] == "val/map"


def test_values_as_agents_and_people_write_them():
    config = compose(["padding=16.0", "finetune.steps=30.0", "proposals.limit=None", "run_dir=007"])
    assert (config.padding, config.finetune.steps, config.proposals.limit, config.run_dir) == (16, 30, None, "007")
    for path in ("données (1)/猫", r"C:\My Data\x", "it's=here", "/a/b c"):
        assert compose(["data=voc", f"data.root={path}"]).data.root == path


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["svm.negativ_iou=0.2"],
            "no setting svm.negativ_iou; at that level, choose from layer, negative_iou",
        ),
        (["paddin=3"], "padding"),
        (["finetune.steps=many"], "finetune.steps"),
        (["finetune.iou=1.5", "bbox.min_iou=-1"], "2 problems"),
        (["padding=114"], "from 0 to 113"),
        (["warp=square"], "anisotropic, isotropic_context, isotropic"),
        (["backbone=resnet"], "resnet18"),
        (["svm.layer=fc8"], "pool5, fc6, fc7"),
        (["svm.layer=fc7", "finetune.steps=0"], "has no trained fc7"),
        (["classifier=softmax", "finetune.steps=0"], "needs finetune.steps"),
        (["regions=shared", "mean=region"], "needs regions=crop"),
        (["trainer.devices=2"], "need trainer=ddp"),
        (["trainer=ddp", "trainer.num_nodes=2"], "torchrun or srun"),
        (["--multirun", "trainer=ddp", "seed=1,2"], "one job for each point"),
        (["seed=1,2"], "--multirun"),
    ],
)
def test_bad_settings_are_refused_before_any_work(overrides, message, capsys, tmp_path):
    assert rcnn("train", *TINY, *overrides) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_missing_data_is_explained(capsys):
    assert rcnn("train", "data=voc") == rcnn("train", "data=voc", "data.root=nowhere") == 1
    assert capsys.readouterr().err.splitlines() == [
        "error: give a value for data.root, as in data.root=VALUE",
        "error: there is no data at nowhere",
    ]
