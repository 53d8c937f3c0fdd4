import runpy

import pytest
import yaml
from helpers import REPO, TINY, rcnn, sweep_points

from rcnn.cli.launch import compose
from rcnn.config.schema import as_plain
from rcnn.pipeline.run_folder import fingerprint

CONF = REPO / "conf"
NEEDED = {f"data={path.stem}": "data.root" for path in CONF.glob("data/*.yaml") if "root: ???" in path.read_text()}
NEEDED |= {"backbone=timm": "backbone.name", "proposals=file": "proposals.path"}
CHOICES = [f"{path.parent.name}={path.stem}" for path in sorted(CONF.glob("*/*.yaml")) if path.parent.name != "sweep"]


@pytest.mark.parametrize("choice", CHOICES)
def test_every_choice_composes_to_a_valid_config(choice):
    config = compose([choice, *([f"{NEEDED[choice]}=x"] if choice in NEEDED else [])])
    is_improved = choice in ("experiment=fast", "experiment=best")
    assert (config.finetune.positives, config.finetune.negatives) == ((64, 128) if is_improved else (32, 96))
    assert (config.refine, config.tiles, config.views.count) == (
        ("edges", "auto", "auto") if is_improved else ("none", "off", 0)
    )


@pytest.mark.parametrize("path", sorted(CONF.glob("sweep/*.yaml")), ids=lambda path: path.stem)
def test_every_point_of_a_sweep_is_valid_and_is_judged_on_validation(path):
    points = sweep_points(path)
    assert len({fingerprint(as_plain(compose(point))) for point in points}) == len(points) > 1
    assert yaml.safe_load(path.read_text())["metric"]["name"] == "val/map"


def test_the_settings_page_is_current_and_says_what_every_setting_means():
    page = runpy.run_path(str(REPO / "docs/settings_page.py"))["page"]()
    assert page == (REPO / "docs/settings.md").read_text("utf-8"), "run python docs/settings_page.py"
    for group, values in as_plain(compose([])).items():
        for name in values if isinstance(values, dict) and group not in ("callbacks", "logger") else [group]:
            assert name == "_target_" or f"| `{name}` |" in page


def test_values_as_agents_and_people_write_them():
    config = compose(["padding=16.0", "finetune.steps=30.0", "proposals.limit=None", "run_dir=007"])
    assert (config.padding, config.finetune.steps, config.proposals["limit"], config.run_dir) == (16, 30, None, "007")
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
        (["padding=114"], "less than 113.5"),
        (["warp=square"], "anisotropic, isotropic_context, isotropic"),
        (["backbone=resnet"], "resnet18"),
        (["svm.layer=fc8"], "'pool5', 'fc6' or 'fc7'"),
        (["svm.layer=fc7", "finetune.steps=0"], "has no trained fc7"),
        (["classifier=softmax", "finetune.steps=0"], "needs finetune.steps"),
        (["regions=shared", "mean=region"], "needs regions=crop"),
        (["trainer.devices=2"], "need trainer=ddp"),
        (["trainer=ddp", "trainer.num_nodes=2"], "torchrun or srun"),
        (["--multirun", "trainer=ddp", "seed=1,2"], "one job for each point"),
        (["seed=1,2"], "--multirun"),
        (["+finetune.stepz=3"], "no setting finetune.stepz; at that level, choose from iou, soft_labels"),
        (["+paddin=3"], "no setting paddin"),
        (["+proposals.sizes=3"], "choose from size, fixed_width"),
        (["+trainer.gradient_clip=1"], "gradient_clip_val"),
        (["+data.reader.trian=3"], "trian"),
        (["proposals.size=3"], "proposals.size=3"),
        (["proposals._target_=nowhere.Proposer"], "nowhere"),
        (["classifier=softmax", "svm.c=1"], "nothing would read svm.c: it needs classifier=svm"),
        (["finetune.steps=0", "finetune.lr=1"], "it needs finetune.steps above 0"),
        (["finetune.steps=0", "backbone.neck_width=8"], "a new neck and head need"),
        (["finetune.momentum=0.5"], "it needs finetune.optimizer=sgd"),
        (["bbox.enabled=false", "bbox.min_iou=0.5"], "it needs bbox.enabled=true"),
        (["regions=shared", "backbone.crop_size=96"], "it needs regions=crop"),
        (["proposals=opencv", "proposals.sigma=1"], "OpenCVSearch takes size"),
        (["backbone=alexnet", "backbone.grid=3"], "keep their own"),
        (["data.test_fraction=0.5"], "nothing is held out"),
        (["proposer_training.steps=5"], "parameters to train"),
        (["refiner.width=8"], "it needs refine=edges"),
        (["tiles=8"], "tiles"),
        (["experiment=fast", "proposals.size=200"], "size"),
        (["data=demo", "data.root=."], "does not read data.root"),
        (["data.classes=[hard", "hat]"], "in quotes"),
    ],
)
def test_bad_settings_are_refused_before_any_work(overrides, message, capsys, tmp_path):
    assert rcnn("train", *TINY, *overrides) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_names_and_patterns_need_no_quotes_of_their_own():
    config = compose(["data.classes=[café,hard hat, 'a,b',7,猫 (big)]", r"data.group=p(\d+)/[a-z]{2,}$"])
    assert config.data.classes == ["café", "hard hat", "a,b", "7", "猫 (big)"]
    assert config.data.group == r"p(\d+)/[a-z]{2,}$"


@pytest.mark.parametrize("recipe", [[], ["experiment=fast"], ["experiment=paper"]])
def test_a_root_alone_is_recognised_and_gets_no_budget_of_the_demos(recipe):
    alone, named = (compose([*recipe, *data, "data.root=mine"]) for data in ([], ["data=voc"]))
    assert alone.data.reader == {"_target_": "rcnn.data.formats.open_data", "root": "mine"}
    assert (alone.finetune, alone.proposals) == (named.finetune, named.proposals)


def test_in_a_sweep_an_unread_setting_is_only_named_but_a_mistyped_one_is_refused(run_dir, monkeypatch, capsys):
    assert rcnn("train", "--multirun", *TINY, "classifier=softmax", "svm.c=1") == 0
    assert "nothing would read svm.c" in capsys.readouterr().out
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    assert rcnn("train", *TINY, "classifier=softmax", "svm.c=1") == 0
    assert "nothing would read svm.c" in capsys.readouterr().out
    assert rcnn("train", *TINY, "+svm.cc=1") == 1


def test_missing_data_is_explained(capsys):
    assert rcnn("train", "data=voc") == rcnn("train", "data=voc", "data.root=nowhere") == 1
    assert capsys.readouterr().err.splitlines() == [
        "error: give a value for data.root, as in data.root=VALUE",
        "error: there is no data at nowhere",
    ]
