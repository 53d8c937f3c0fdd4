import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import DATA, needs_data, write

from rcnn import RcnnError
from rcnn.cache.entries import Cache
from rcnn.cache.sources import Sources
from rcnn.cli.launch import compose
from rcnn.data.formats import open_data
from rcnn.data.images import load_image
from rcnn.data.labels import training_regions
from rcnn.data.splits import Splits, load_splits
from rcnn.finetune.datamodules import RegionDataModule
from rcnn.model.backbone import Architecture
from rcnn.model.encoder import Encoding
from rcnn.model.receptive_field import receptive_field
from rcnn.model.warp import Warp
from rcnn.model.zoo import build_backbone
from rcnn.pipeline.encoding import ENCODERS

IMAGE = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)


def encoder_of(backbone, regions="crop", image_size=1024):
    return ENCODERS[regions](backbone, Encoding(tuple(255 * m for m in backbone.mean), Warp(padding=0), image_size))


def source_of(encoder, image):
    return encoder(torch.from_numpy(image))[encoder.source]


@torch.no_grad()
def fc7_of_whole(encoder, image):
    size = image.shape[1::-1]
    return encoder.head(encoder.pool5_of(source_of(encoder, image), torch.tensor([[0.0, 0, *size]]), size))


def test_alexnet_from_a_file_is_torchvisions_in_both_modes(tmp_path):
    reference = torchvision.models.alexnet().eval()
    torch.save(reference.state_dict(), tmp_path / "alexnet.pth")
    backbone = build_backbone(Architecture("alexnet", 224), str(tmp_path / "alexnet.pth"))
    pixels = torchvision.transforms.functional.to_tensor(IMAGE)
    normalised = torchvision.transforms.functional.normalize(pixels, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    expected = reference.classifier[:6](reference.features(normalised[None]).flatten(1))
    for regions in ("crop", "shared"):
        torch.testing.assert_close(fc7_of_whole(encoder_of(backbone, regions, 224), IMAGE), expected, atol=1e-4, rtol=0)


@needs_data
def test_vgg16s_published_head_is_wired_and_normalised():
    reference = timm.create_model("vgg16.tv_in1k", pretrained=True).eval()
    encoder = encoder_of(build_backbone(Architecture("vgg16.tv_in1k", crop_size=224)))
    car = load_image(DATA / "VOCdevkit/VOC2007/JPEGImages/000012.jpg")[70:294, 140:364].copy()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(reference) | {"crop_pct": 1})
    with torch.no_grad():
        ours = reference.head.fc(fc7_of_whole(encoder, car))
        expected = reference(transform(torchvision.transforms.functional.to_pil_image(car))[None])
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)
    cars = {436, 468, 511, 609, 627, 656, 661, 717, 734, 751, 757, 817, 864}  # in ImageNet's numbering
    assert ours.argmax().item() in cars


@pytest.mark.parametrize("regions", ["crop", "shared"])
@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("test_vit", (-1,)),
        ("test_vit", (1, 3)),
        ("test_convnext", (2, 3)),
        ("mobilenetv3_small_050", (-1,)),
        ("dla34", (-1,)),
    ],
)
def test_timm_families_give_features_in_both_modes(name, stages, regions):
    backbone = build_backbone(Architecture(name, 64, 3, stages, 16), "random")
    encoder = encoder_of(backbone, regions, 100)
    for boxes in (torch.tensor([[1.0, 2, 50, 90], [0, 0, 150, 100]]), torch.zeros(0, 4)):
        scoring, pool5 = encoder.describe(encoder(torch.from_numpy(IMAGE[:100, :150].copy())), boxes, "fc7")
        assert scoring.shape == (len(boxes), 16) and pool5.shape == (len(boxes), backbone.width("pool5"))
        assert pool5.isfinite().all()


@pytest.mark.parametrize("regions", ["crop", "shared"])
@torch.no_grad()
def test_detecting_sees_the_pool5_that_a_neck_was_tuned_on(regions):
    encoder = encoder_of(build_backbone(Architecture("test_vit", 64, 3, neck_width=5), "random"), regions, 128)
    source, boxes = source_of(encoder, IMAGE), torch.tensor([[1.0, 2, 50, 90], [100, 100, 224, 104]])
    tuned_on = encoder.pool5(encoder.sample(source, encoder.encoding.warp(boxes, (224, 224))))
    assert tuned_on.shape == (2, 3 * 3 * 5)
    torch.testing.assert_close(encoder.pool5_of(source, boxes, (224, 224)), tuned_on, atol=1e-4, rtol=0)


def test_a_timm_model_takes_weights_from_a_file(tmp_path):
    reference = timm.create_model("test_resnet")
    torch.save(reference.state_dict(), tmp_path / "w.pth")
    backbone = build_backbone(Architecture("test_resnet", 32), str(tmp_path / "w.pth"))
    assert torch.equal(backbone.trunk.model.conv1[0].weight, reference.conv1[0].weight)


def test_faults_in_names_weights_and_the_network_are_explained(tmp_path, monkeypatch):
    def no_network(*args, **kwargs):
        raise OSError("no route to host")

    monkeypatch.setattr(torchvision.models._api, "load_state_dict_from_url", no_network)
    for name, weights, cause in [
        ("resnet19", "random", "resnet18"),
        ("hf-hub:someone/model", "random", "there is no backbone"),
        ("alexnet", "nowhere.pth", "not a file"),
        ("resnet18", str(write(tmp_path / "w.pth", "junk")), "cannot build resnet18"),
        ("alexnet", "published", "no route to host.*backbone.weights=FILE"),
    ]:
        with pytest.raises(RcnnError, match=cause):
            build_backbone(Architecture(name), weights)


@pytest.mark.parametrize(
    ("name", "stages", "cell", "side"), [("alexnet", (), 3, 195), ("resnet18.tv_in1k", (2,), 14, 99)]
)
def test_the_receptive_field_is_where_gradients_reach(name, stages, cell, side):
    trunk = build_backbone(Architecture(name, stages=stages), "published" if stages else "random").trunk
    images = torch.randn(24, 3, 227, 227, generator=torch.Generator().manual_seed(0), requires_grad=True)
    trunk(images)[:, :, cell, cell - 1].sum().backward()
    ys, xs = images.grad.abs().sum(dim=(0, 1)).nonzero().T
    field = receptive_field(trunk, 227, cell, cell - 1)
    assert field == (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1)
    assert field[3] - field[1] == side


@pytest.mark.parametrize("regions", ["crop", "shared"])
@pytest.mark.parametrize("warp", ["anisotropic", "isotropic"])
@torch.no_grad()
def test_a_batch_shows_each_drawn_region_and_mirrors_half_of_the_images(regions, warp, blocks, tmp_path):
    backbone = build_backbone(Architecture("test_vit", 64, 3), "random")
    encoder = ENCODERS[regions](backbone, Encoding((120, 120, 120), Warp(warp), 128))
    dataset = load_splits(open_data(blocks), Splits())
    boxes = torch.tensor([[1.0, 2, 50, 90], [60, 5, 128, 30]])
    proposals = {record: boxes for records in dataset.splits.values() for record in records}
    sources, recipe = Sources(Cache(tmp_path), encoder), compose([]).finetune
    data = RegionDataModule(dataset, proposals, sources, recipe, seed=0, val_batches=0, workers=0)
    draw = data.samplers["train"][0]
    draw = draw.select(draw.images.argsort(kind="stable"))
    assert 0.25 < draw.mirrored.mean() < 0.75
    for sample, image, row, mirrored in zip(
        data.batch("train", 0, 1, 0)["samples"], draw.images, draw.rows, draw.mirrored, strict=True
    ):
        record = dataset.splits["train"][image]
        windows = encoder.encoding.warp(training_regions(record, boxes)[[row]], record.size)
        (alone,) = encoder.sample(sources.source(record), windows)
        torch.testing.assert_close(sample, alone.flip(2) if mirrored else alone, atol=0.02, rtol=0)
