"""Near copies stay on one side of a split, and nothing else is grouped."""

from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from helpers import DATA, needs_data, record, write
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from rcnn import RcnnError
from rcnn.data.demo import draw_scene
from rcnn.data.formats import open_data
from rcnn.data.groups import Group
from rcnn.data.splits import Splits, hold_out, load_splits

LABEL = (
    "<annotation><object><name>thing</name>"
    "<bndbox><xmin>5</xmin><ymin>5</ymin><xmax>40</xmax><ymax>40</ymax></bndbox></object></annotation>"
)
ALTERATIONS = {
    "mirrored": ImageOps.mirror,
    "turned": lambda image: image.rotate(90, expand=True),
    "relit": lambda image: ImageEnhance.Brightness(image).enhance(0.6),
    "shrunk": lambda image: image.resize((128, 96)),
    "cropped": lambda image: image.crop((14, 6, 248, 182)),
    "tilted": lambda image: image.rotate(6, Image.Resampling.BILINEAR),
}


def scene(number):
    return Image.fromarray(draw_scene(np.random.default_rng([7, number]))[0])


def add(name, image):
    path = Path("data", f"{name}.jpg")
    write(path.with_suffix(".xml"), LABEL)
    image.save(path, quality=70)


def scrambled(*numbers):
    """A name that says nothing."""
    return np.random.default_rng(numbers).bytes(6).hex() + "x"


def load(**settings):
    return load_splits(open_data(Path("data")), Splits(**settings))


def roles(dataset):
    return {item.file.stem: role for role, records in dataset.splits.items() for item in records}


def assert_together(groups, **settings):
    for seed in range(2):
        role_of = roles(load(split_seed=seed, **settings))
        assert [len({role_of[name] for name in group}) for group in groups] == [1] * len(groups)
        assert list(role_of.values()).count("test") == pytest.approx(0.2 * len(role_of), rel=0.35)


@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_copies_under_unrelated_names_stay_together(alteration):
    for n in range(20):
        add(scrambled(n, 1), scene(n)), add(scrambled(n, 2), ALTERATIONS[alteration](scene(n)))
    assert_together([[scrambled(n, 1), scrambled(n, 2)] for n in range(20)])
    assert "40 images are in 20 groups" in " ".join(load().notes)


@pytest.mark.parametrize("forms", [("p{}_jpg.rf.0a1b", "p{}_jpg.rf.ffe2", "p{}"), ("p{}", "p{}_aug1", "p{} - Copy")])
def test_copies_by_name_stay_together_however_they_look(forms):
    groups = [[form.format(n) for form in forms] for n in range(15)]
    for n, name in enumerate(name for group in groups for name in group):
        add(name, scene(n))
    assert_together(groups)


def test_copies_are_found_in_a_set_too_large_to_compare_every_pair(monkeypatch):
    monkeypatch.setattr("rcnn.data.looks._BUCKET", 16)
    for n in range(40):
        add(scrambled(n, 1), scene(n)), add(scrambled(n, 2), ImageOps.mirror(scene(n)))
    assert "80 images are in 40 groups" in " ".join(load().notes)


def test_numbered_unrelated_photos_split_as_ever_and_a_new_one_moves_few():
    for n in range(40):
        add(f"IMG_{n:04}", scene(n))
    dataset = load()
    before = roles(dataset)
    assert [item.file.stem[-2:] for item in dataset.splits["test"]] == ["03", "18", "19", "20", "21", "30", "34", "36"]
    assert not dataset.notes
    add("new", ImageOps.mirror(scene(3)))
    assert sum(before.get(name, role) != role for name, role in roles(load()).items()) <= 3


def panning(count, first_scene=0):
    """The frames of a camera that moves along a row of scenes."""
    strip = Image.fromarray(np.hstack([scene(first_scene + n) for n in range(count // 20 + 2)]))
    return [strip.crop((12 * n, 0, 12 * n + 256, 192)) for n in range(count)]


def on_fixed_background(places):
    image = scene(0)
    for x, y in places:
        ImageDraw.Draw(image).ellipse((x, y, x + 24, y + 24), "white", "black", 3)
    return image


@pytest.mark.parametrize("camera", ["panning", "fixed", "panning, with scrambled names"])
def test_one_long_video_is_split_into_blocks_of_time_with_gaps(camera):
    walk = (on_fixed_background([(2 * n, 80 + 60 * np.sin(n / 9))]) for n in range(100))
    names = [scrambled(n) if "scrambled" in camera else f"frame{n}" for n in range(100)]
    for name, frame in zip(names, walk if camera == "fixed" else panning(100), strict=True):
        add(name, frame)
    times = {role: [names.index(item.file.stem) for item in part] for role, part in load().splits.items()}
    assert len(times["train"]) >= 45 and 14 <= len(times["test"]) <= 26 and times["val"]
    for first, second in combinations(times.values(), 2):
        assert np.abs(np.subtract.outer(first, second)).min() > 2


def test_short_clips_stay_whole():
    for clip in range(10):
        for n, frame in enumerate(panning(6, first_scene=2 * clip)):
            add(f"clip{clip}_{n}", frame)
    assert_together([[f"clip{clip}_{n}" for n in range(6)] for clip in range(10)])


def test_a_fixed_cameras_photos_are_apart_but_their_copies_are_together():
    rng = np.random.default_rng(0)
    for n in range(40):
        photo = on_fixed_background(rng.uniform(10, (220, 160), (4, 2)))
        add(f"shot{n}", photo), add(scrambled(n), ALTERATIONS["relit"](ImageOps.mirror(photo)))
    assert_together([[f"shot{n}", scrambled(n)] for n in range(40)])
    assert "80 images are in 40 groups" in " ".join(load().notes)


def test_the_users_groups_stay_together():
    groups = [[f"patient{patient}-scan{n}" for n in range(3)] for patient in range(10)]
    for n, name in enumerate(name for group in groups for name in group):
        add(name, scene(n))
    assert_together(groups, group=r"patient\d+")
    assert_together(groups, group=r"(\d+)-scan\d")
    for pattern, cause in [("(", "not a regular"), ("site", "matches none"), ("patient", "in 1 groups")]:
        with pytest.raises(RcnnError, match=cause):
            load(group=pattern)


def test_the_users_own_splits_are_kept_and_their_leaks_are_listed():
    for n in range(10):
        add(f"{'train' if n < 8 else 'test'}/{n}", scene(n))
    add("test/mirrored", ImageOps.mirror(scene(2)))
    dataset = load()
    (leak,) = dataset.leaks
    assert (Path(leak["image"]).name, leak["split"], Path(leak["other_image"]).name) == (
        "mirrored.jpg",
        "test",
        "2.jpg",
    )
    assert len(dataset.splits["test"]) == 3 and "mirrored.jpg" in " ".join(dataset.notes)


def test_the_audits_split_survives_faulty_files_and_too_few_images():
    add("good", scene(0)), add("bad", scene(1))
    write(Path("data/bad.jpg"), "not an image")
    reader = open_data(Path("data"))
    dataset = load_splits(reader, Splits(), strict=False)
    assert roles(dataset) == {"good": "train"} and "too few" in " ".join(dataset.notes)
    assert "bad.jpg" in " ".join(reader.problems)


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=5), min_size=1, max_size=12), st.integers(0, 9))
def test_holding_out_takes_whole_groups_and_leaves_every_class(labels, seed):
    groups = [
        Group([replace(record([[0, 0, 9, 9]], [label]), path=Path(f"{g}-{n}")) for n, label in enumerate(own)])
        for g, own in enumerate(labels)
    ]
    records = [item for group in groups for item in group.records]
    rest, held = hold_out(records, groups, 0.3, seed)
    assert len(rest) + len(held) == len(records)
    assert all(len({item in held for item in group.records}) == 1 for group in groups)
    assert {item.labels[0] for item in rest} == {item.labels[0] for item in records}


@needs_data
def test_bccd_has_only_its_two_repeated_shots():
    dataset = load_splits(open_data(DATA / "BCCD"), Splits())
    assert [(leak["image"][-7:], leak["other_image"][-7:]) for leak in dataset.leaks] == [("391.jpg", "386.jpg")]
    assert "2 images are in 1 groups" in " ".join(dataset.notes)
