"""Windows cannot fork, a forked worker cannot use CUDA, and Apple's MPS has no float64."""

import multiprocessing
import pickle
import threading
import traceback
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMALL_BACKBONE, TINY, on_shapes_with_masks, rcnn, train, write_crops
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import rcnn as package
from rcnn import Detector
from rcnn.cache.entries import Cache, Key, Task
from rcnn.finetune.datamodules import RegionDataModule, StepDataModule
from rcnn.finetune.workers import Steps
from rcnn.pipeline import networks

PACKAGE = str(Path(package.__file__).parent)
SHARED = ["regions=shared", "image_size=128"]
FEW = ["data.train_images=6", "data.test_images=2"]


@pytest.fixture
def spawned_workers(monkeypatch):
    """Make batches in worker processes, as on a GPU, and start those as Windows does."""
    monkeypatch.setattr(StepDataModule, "uses_workers", lambda data: data.workers > 0)
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(method, force=True)


def test_a_spawned_worker_trains_the_same_detector_though_maps_are_lost_under_it(request, monkeypatch, tmp_path):
    settings = [*TINY, *SHARED, *FEW, "finetune.val_batches=0", "finetune.images_per_batch=1", "workers=1"]
    train(tmp_path / "plain", "cache_dir=plain-cache", base=settings)
    request.getfixturevalue("spawned_workers")
    prepare, batch, made_here = RegionDataModule.prepare, RegionDataModule.batch, []

    def prepare_and_damage(data):
        prepare(data)
        data.sources.encoder.backbone.trunk.session = threading.Lock()  # like ONNX Runtime's, it does not pickle
        drawn = sorted({int(data.samplers["train"][step].images[0]) for step in range(12)})
        pruned, damaged = (data.sources.task(data.dataset.splits["train"][image]).key for image in drawn[:2])
        cache = data.sources.cache
        cache.path(pruned).unlink()
        cache.path(damaged).write_bytes(cache.path(damaged).read_bytes()[:-100])

    def noted_batch(data, *step):
        made_here.append(step)
        return batch(data, *step)

    noted_batch.__name__ = "batch"  # a method is pickled by its name
    monkeypatch.setattr(RegionDataModule, "prepare", prepare_and_damage)
    monkeypatch.setattr(RegionDataModule, "batch", noted_batch)
    train(tmp_path / "spawned", "cache_dir=cache", base=settings)
    assert 2 <= len(made_here) <= 6
    assert Path("spawned/detector.safetensors").read_bytes() == Path("plain/detector.safetensors").read_bytes()


@pytest.mark.parametrize("kind", ["crops", "views", "trained trunk", "pre-training"])
def test_every_kind_of_batch_is_made_from_a_pickle_that_has_no_weights(kind, shapes, monkeypatch, tmp_path):
    class CheckedError(Exception):
        pass

    def check(trainer, module, data, checkpoint):
        data.trainer, steps = trainer, ("train", 0, 1, range(2))
        module.encoder.backbone.trunk.session = threading.Lock()
        sent = bytes(ForkingPickler.dumps(Steps(data.for_workers().batch, *steps)))
        assert b"_rebuild_parameter" not in sent and b"rebuild_storage_f" not in sent  # no weights, no shared memory
        for theirs, ours in zip(
            *(tree_leaves(own[1]) for own in (pickle.loads(sent), Steps(data.batch, *steps))), strict=True
        ):
            assert torch.equal(theirs, ours) if isinstance(ours, torch.Tensor) else theirs == ours
        raise CheckedError

    monkeypatch.setattr(networks, "fit", check)
    command = ["train", *TINY, *FEW]
    if kind == "views":
        command += [*SHARED, "views.count=4", "views.side=96"]
    elif kind == "trained trunk":
        command += [*SHARED, "finetune.train_trunk=true", "finetune.images_per_batch=2"]
    elif kind == "pre-training":
        write_crops(shapes, tmp_path / "crops")
        command = ["pretrain", "root=crops", "batch_size=4", *SMALL_BACKBONE, "trainer.accelerator=cpu"]
    with pytest.raises(CheckedError):
        rcnn(*command, "run_dir=run")


class NoFloat64OnDevice(TorchFunctionMode):
    """This follows which tensors would be on the model's device, and notes each line that gives one of them float64.

    Parameters are there, as is all that is sent to a `torch.device` or made on one, and all that is computed from
    those. `.cpu()` and `.to("cpu")` bring a tensor back.
    """

    def __init__(self):
        super().__init__()
        self.faults = set()

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        given = list(_flat([*arguments, *(options or {}).values()]))
        if function in (torch.Tensor.to, torch.Tensor.cpu) and result is arguments[0]:
            result = result.view_as(result)  # a real move would make another tensor
        is_brought_back = function is torch.Tensor.cpu or any(isinstance(own, str) and own == "cpu" for own in given)
        if not is_brought_back and any(map(_is_on_device, given)):
            made = [own for own in _flat([result]) if isinstance(own, torch.Tensor)]
            # A move may convert its input on the way, and any device takes a scalar from the CPU.
            read = [] if function is torch.Tensor.to else [own for own in given if getattr(own, "ndim", 0)]
            if any(own.dtype == torch.float64 for own in made + read):
                frames = (frame for frame in traceback.extract_stack() if frame.filename.startswith(PACKAGE))
                self.faults.add(tuple(f"{Path(frame.filename).name}: {frame.line}" for frame in frames)[-2:])
            for own in made:
                own.is_on_device = True
        return result


def _flat(values):
    for value in values:
        yield from value if isinstance(value, list | tuple) else [value]


def _is_on_device(value):
    return isinstance(value, torch.device | torch.nn.Parameter) or hasattr(value, "is_on_device")


@pytest.mark.parametrize(
    ("compute", "is_fault"),
    [
        (lambda weight: (2 * weight).double(), True),
        (lambda weight: torch.from_numpy(np.ones(3)).to(weight.device), True),
        (lambda weight: torch.ones(3, dtype=torch.float64, device=weight.device), True),
        (lambda weight: torch.cat([weight + 1]).detach().copy_(torch.from_numpy(np.ones(3))), True),
        (lambda weight: (2 * weight).cpu().double(), False),
        (lambda weight: weight * torch.from_numpy(np.ones(3)).float().to(weight.device), False),
    ],
)
def test_float64_is_noticed_on_the_device_alone(compute, is_fault):
    with NoFloat64OnDevice() as mode:
        compute(torch.nn.Parameter(torch.ones(3)))
    assert bool(mode.faults) == is_fault


def test_detection_keeps_float64_off_the_device(run_dir, learned_run, blocks):
    image = next(blocks.glob("test/*.png"))
    with NoFloat64OnDevice() as mode:
        crops, learned = (Detector.load(folder, torch.device("cpu")) for folder in (run_dir, learned_run))
        found = [crops(image, 0), crops(image, 0, np.array([[0, 0, 30, 30.0]]))]
        found += [*learned([image, image], 0), learned(image, 0, tiles=64)]
    assert not mode.faults and all(len(own["boxes"]) for own in found)


@pytest.mark.parametrize("classifier", ["svm", "softmax"])
def test_training_keeps_float64_off_the_device(classifier, learned_parts, tmp_path):
    short = ["finetune.steps=1", "finetune.soft_labels=0.2", "data.train_images=4", "data.test_images=1"]
    steps = [f"{name}_training.steps=1" for name in ("proposer", "refiner", "mask")]
    parts = [*on_shapes_with_masks(learned_parts), "views.count=8", *steps]
    with NoFloat64OnDevice() as mode:
        train(tmp_path / "run", *short, "report.pictures=0", base=TINY if classifier == "svm" else parts)
    assert not mode.faults


def test_filling_the_cache_asks_for_the_room_that_its_first_files_suggest(tmp_path, monkeypatch):
    needs, cache = [], Cache(tmp_path)
    monkeypatch.setattr("rcnn.cache.entries.require_space", needs.append)
    cache.fill([Task(Key.of("features", n), lambda: {"values": torch.arange(999)}) for n in range(10)], "Filling", 1)
    (size,) = {file.size for file in cache.files()}
    assert needs == [{tmp_path: 7 * size}]


def test_pruning_goes_on_past_an_entry_that_windows_would_not_remove(tmp_path, monkeypatch, capsys):
    cache, unlink = Cache(tmp_path), Path.unlink
    keys = [Key.of("maps", n) for n in range(3)]
    for key in keys:
        cache.write(key, {"values": torch.ones(1)})

    def unlink_unless_mapped(path, **options):
        if path == cache.path(keys[-1]):
            raise PermissionError
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", unlink_unless_mapped)
    assert rcnn("cache", "--cache-dir", tmp_path, "--max-gb", 0) == 0
    assert [key in cache for key in keys] == [False, False, True] and "Pruned 2 entries" in capsys.readouterr().out
