"""Videos in `rcnn.read_video` and `rcnn detect`, and the counts."""

import csv
import json
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from helpers import rcnn, save_image, write
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rcnn import Detector, RcnnError, read_video
from rcnn.data.formats import open_data
from rcnn.data.images import load_image
from rcnn.data.loading import load_dataset
from rcnn.progress import map_in_threads

LOSSLESS = {"codec": "png", "pixel_format": "rgb24"}


def moving(count, size=(64, 48)):
    pattern = cv2.resize(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8), size)
    return [np.roll(pattern, 5 * step, axis=1) for step in range(count)]


def add_sound(container, stream, seconds):
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.float32), "fltp", "mono")
    silence.sample_rate, silence.pts = 8000, 0
    container.mux([*stream.encode(silence), *stream.encode()])


def save_video(name, frames, *, codec="libx264", pixel_format="yuv420p", ticks=None, sound=0, adjust=None):
    """Save frames that are shown at `ticks`, which are 25ths of a second, with so many seconds of sound."""
    path = write(Path(name), b"")
    index_first = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(path, "w", options=index_first) as container:
        stream = container.add_stream(codec, rate=25)
        encoder = stream.codec_context
        (encoder.height, encoder.width), encoder.pix_fmt, encoder.thread_count = frames[0].shape[:2], pixel_format, 1
        if adjust:
            adjust(stream)
        if sound:
            add_sound(container, container.add_stream("aac", rate=8000), sound)
        for tick, pixels in zip(ticks or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def opencv_frames(path):
    capture = cv2.VideoCapture(str(path))
    while (frame := capture.read()[1]) is not None:
        yield frame[..., ::-1], capture.get(cv2.CAP_PROP_POS_MSEC) / 1000


def difference(first, second):
    return np.abs(first.astype(int) - second).mean()


def table(name):
    with Path(name).open(encoding="utf-8-sig") as stream:
        return list(csv.reader(stream))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("http:%d 猫.MOV", {}),
        ("long sound.mkv", {"sound": 2}),
        ("a.webm", {"codec": "libvpx"}),
        ("reordered.avi", {}),
        ("late start.mts", {}),
        ("a.wmv", {"codec": "wmv2"}),
        ("a.flv", {}),
    ],
)
def test_a_video_gives_its_frames_in_order_with_their_times(name, options):
    shown = moving(10)
    frames = list(read_video(save_video(name, shown, **options), every=3))
    assert [(frame.index, frame.time) for frame in frames] == [(0, 0), (3, 0.12), (6, 0.24), (9, 0.36)]
    assert [np.argmin([difference(frame.pixels, one) for one in shown]) for frame in frames] == [0, 3, 6, 9]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_times_follow_a_variable_frame_rate(name):
    path = save_video(name, moving(5), ticks=[0, 1, 2, 50, 53])
    assert [frame.time for frame in read_video(path)] == [0, 0.04, 0.08, 2, 2.12]


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_a_phones_video_is_upright(degrees, is_mirrored):
    stored = moving(1, (33, 21))
    path = save_video("a.mov", stored, **LOSSLESS, adjust=lambda s: s.set_display_rotation(degrees, hflip=is_mirrored))
    turned = np.rot90(stored[0], degrees // 90)
    (frame,) = read_video(path)
    np.testing.assert_array_equal(frame.pixels, turned[:, ::-1] if is_mirrored else turned)
    if not is_mirrored:
        np.testing.assert_array_equal(frame.pixels, next(opencv_frames(path))[0])


def test_wide_pixels_are_made_square():
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    path = save_video("a.mp4", moving(1), adjust=widen)
    assert next(read_video(path)).pixels.shape == (48, 96, 3)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {}), ("a.mkv", {}), ("a.webm", {"codec": "libvpx"}), ("a.avi", {"codec": "mpeg4"}), ("a.flv", {})],
)
def test_a_cut_off_file_gives_its_first_frames_and_is_named(name, options):
    path = save_video(name, moving(30), **options)
    whole, content = list(read_video(path)), path.read_bytes()
    with av.open(path) as container:
        packet = list(container.demux())[20]
    for length in (packet.pos, packet.pos + packet.size // 2):
        kept = []
        with pytest.raises(RcnnError, match=f"cut-{name}: cut off or damaged after"):
            kept.extend(read_video(write(Path(f"cut-{name}"), content[:length])))
        assert 17 <= len(kept) <= 20
        for frame, true in zip(kept, whole, strict=False):
            assert frame.time == true.time and (frame.pixels == true.pixels).all()


def test_a_damaged_frame_is_not_passed_off_as_whole():
    path = save_video("a.avi", moving(20, (160, 120)), codec="mpeg4")
    content = bytearray(path.read_bytes())
    with av.open(path) as container:
        packet = list(container.demux())[12]
    content[packet.pos + packet.size // 2 : packet.pos + packet.size] = bytes(packet.size - packet.size // 2)
    with pytest.raises(RcnnError, match="damaged after 12 frames"):
        list(read_video(write(path, bytes(content))))


def test_files_that_are_no_videos_are_named():
    with av.open("sound.mp4", "w") as container:
        add_sound(container, container.add_stream("aac", rate=8000), 1)
    write(Path("empty.mp4"), b"")
    write(Path("playlist.mp4"), f"ffconcat version 1.0\nfile {save_video('other.mp4', moving(2))}\n")
    causes = {"sound": "no video stream", "empty": "not a readable", "playlist": "not a readable", "absent": "No such"}
    for name, cause in causes.items():
        with pytest.raises(RcnnError, match=f"{name}.mp4: .*{cause}"):
            next(read_video(f"{name}.mp4"))
    with pytest.raises(RcnnError, match="every"):
        next(read_video("other.mp4", every=0))
    with pytest.raises(RcnnError, match="read_video"):
        load_image("other.mp4")


@given(threads=st.integers(1, 4), count=st.integers(0, 20))
def test_threads_read_little_ahead_and_give_all_results_before_an_error(threads, count):
    taken, results = [], []

    def items():
        for number in range(count):
            taken.append(number)
            yield number
        raise RcnnError("cut off")

    with pytest.raises(RcnnError, match="cut off"):
        for result in map_in_threads(str, items(), threads):
            results.append(result)
            assert len(taken) - len(results) <= 2 * threads
    assert results == list(map(str, range(count)))


@pytest.fixture
def scenes(shapes):
    """These have odd sides, and the last is empty."""
    photos = [load_image(shapes / f"JPEGImages/test000{number}.jpg")[:191, :255].copy() for number in range(2)]
    return [*photos, np.full_like(photos[0], (200, 40, 90))]


def test_frames_give_the_rows_counts_and_drawings_of_their_images(run_dir, scenes):
    detector = Detector.load(run_dir)
    detector.classes = ["=1+1", "frame", "image", "frame (class)"]
    detector.save("d.safetensors")
    frames = [scenes[0], scenes[2], scenes[1], scenes[2], scenes[2]]
    path = save_video("in/a.mov", frames, **LOSSLESS, ticks=[0, 1, 2, 3, 30])
    Image.fromarray(scenes[0]).save("in/a.png")
    outputs = "--json", "o.json", "--csv", "o.csv", "--counts", "n.csv", "--draw", "in/drawn"
    assert rcnn("detect", "d.safetensors", "in", "--every", 2, "--min-score", 0, *outputs) == 0

    expected = [detector(frame, min_score=0) for frame in read_video(path, 2)]
    expected.append(expected[0])
    moments = [["0", "0.0"], ["2", "0.08"], ["4", "1.2"], ["", ""]]
    origins = [[name, *moment] for name, moment in zip([str(path)] * 3 + ["in/a.png"], moments, strict=True)]
    header, *rows = table("n.csv")
    assert header == ["image", "frame", "time", "'=1+1", "frame (class) (class)", "image (class)", "frame (class)"]
    counts = [np.bincount(found["labels"], minlength=4).astype(str).tolist() for found in expected]
    assert rows == [origin + count for origin, count in zip(origins, counts, strict=True)]

    header, *rows = table("o.csv")
    assert header == ["image", "frame", "time", "class", "score", "x1", "y1", "x2", "y2"] and rows
    assert [row[:3] for row in rows] == [o for o, found in zip(origins, expected, strict=True) for _ in found["boxes"]]
    boxes = np.concatenate([found["boxes"] for found in expected])
    np.testing.assert_allclose(np.array(rows)[:, 5:].astype(float), boxes, atol=0.01)
    listed = json.loads(Path("o.json").read_text())
    assert [item.get("time") for item in listed] == [0, 0.08, 1.2, None]
    assert list(listed[3]) == ["image", "width", "height", "detections"]

    drawn, times = zip(*opencv_frames("in/drawn/a.mp4"), strict=True)
    assert times == pytest.approx([0, 0.08, 1.2]) and drawn[0].shape == (192, 256, 3)
    assert difference(drawn[0][:191, :255], scenes[0]) > 5
    assert Path("in/drawn/a.jpg").exists()


def test_a_drawn_video_keeps_the_colours_and_the_length(run_dir):
    path = save_video("a.mov", [np.full((16, 16, 3), (200, 40, 90), np.uint8)] * 3, **LOSSLESS, ticks=[0, 25, 50])
    assert rcnn("detect", run_dir, path, "--min-score", 1, "--draw", "drawn") == 0
    np.testing.assert_allclose(next(read_video("drawn/a.mp4")).pixels[8, 8], (200, 40, 90), atol=4)
    if cv2.getVersionMajor() >= 5:  # 4.10 ignores the colour space that a video states
        np.testing.assert_allclose(next(opencv_frames("drawn/a.mp4"))[0][8, 8], (200, 40, 90), atol=4)
    with av.open("drawn/a.mp4") as container:
        assert container.duration == 3 * av.time_base


def test_images_alone_have_no_columns_for_frames(run_dir, detector):
    assert rcnn("detect", run_dir, save_image(Path("a.png")), "--min-score", 1, "--csv", "o", "--counts", "n") == 0
    assert table("o") == [["image", "class", "score", "x1", "y1", "x2", "y2"]]
    assert table("n") == [["image", *detector.classes], ["a.png", "0", "0", "0", "0"]]


def test_a_cut_off_video_keeps_its_first_frames_and_the_other_files(run_dir, capsys):
    content = save_video("whole.mkv", moving(30, (16, 16)), codec="ffv1").read_bytes()
    write(Path("in/a.mkv"), content[: len(content) // 2]), write(Path("in/b.mp4"), "text")
    save_video("in/c.mp4", moving(1, (16, 16)))
    for _ in range(2):
        assert rcnn("detect", run_dir, "in", "--every", 10, "--counts", "n.csv", "--draw", "in/drawn") == 1
        errors = capsys.readouterr().err
        assert "a.mkv: cut off" in errors and "b.mp4: not a readable video" in errors
        assert [row[:2] for row in table("n.csv")[1:]] == [["in/a.mkv", "0"], ["in/a.mkv", "10"], ["in/c.mp4", "0"]]
        assert [len(list(read_video(f"in/drawn/{name}.mp4"))) for name in "ac"] == [2, 1]


def test_labelled_frames_are_a_data_set_and_no_file_of_the_users_is_replaced(run_dir, scenes, capsys):
    path = save_video("[a].mp4", [scene[:190, :254].copy() for scene in scenes[:2]])
    assert rcnn("detect", run_dir, path, "--min-score", 0, "--voc", "out", "--coco", "c.json") == 0
    records, rows = load_dataset(open_data(Path("out")), ["all"]).splits["all"], json.loads(Path("c.json").read_text())
    assert [record.path.name for record in records] == ["[a]_000000.jpg", "[a]_000001.jpg"]
    assert [row["image_id"] for row in rows] == [f"[a]/{one.path.stem}" for one in records for _ in one.boxes] != []

    Path("out/[a]/[a]_000000.xml").unlink()
    refused = {"--voc out": "000001.xml is a label", "--draw .": "one of the inputs", "--proposals p": "is a video"}
    for options, cause in refused.items():
        assert rcnn("detect", run_dir, path, *options.split()) == 1
        assert cause in capsys.readouterr().err
