import os

# The tests run in several processes, each on one core. torch reads this when it is imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from blocks import write_blocks
from helpers import OWN_CONFIGS, train
from hypothesis import settings

from rcnn import Detector

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore:__array__ implementation:DeprecationWarning:pycocotools")


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    """One cache for the session, and no W&B account, whatever the machine has."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "RCNN_CACHE_DIR"):
            patch.setenv(name, str(home / name.lower()))
        yield home / "rcnn_cache_dir"


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def run_dir(cache_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(folder)
    return folder


@pytest.fixture(scope="session")
def shapes(run_dir, cache_dir):
    """The VOC folder that `run_dir` was trained on."""
    return cache_dir / "data/shapes-21-9"


@pytest.fixture(scope="session")
def blocks(tmp_path_factory):
    return write_blocks(tmp_path_factory.mktemp("blocks"), train=40, valid=8, test=12)


@pytest.fixture(scope="session")
def learns(blocks):
    """The overrides of a run that learns the blocks."""
    return [OWN_CONFIGS, "+budget=blocks", f"data.root={blocks}"]


@pytest.fixture(scope="session")
def learned_parts(learns):
    """The overrides of a run with every part of `experiment=fast`, on a small trunk."""
    parts = "regions=shared standardise=true proposals=learned refine=edges classifier=softmax bbox.enabled=false"
    views = "image_size=128 tiles=auto views.count=160 views.side=96"
    networks = "proposals.width=64 proposer_training.lr=0.008 proposer_training.steps=150"
    networks += " refiner.width=16 refiner_training.steps=150"
    return [*learns, *parts.split(), *views.split(), *networks.split(), "backbone.stages=[2]"]


@pytest.fixture(scope="session")
def learned_run(learned_parts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned")
    train(folder, base=learned_parts)
    return folder


@pytest.fixture(scope="session")
def detector(run_dir):
    return Detector.load(run_dir / "detector.safetensors")
