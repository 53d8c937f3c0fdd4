"""Fetching PASCAL VOC from servers that misbehave, and reading its later years."""

import hashlib
import io
import json
import tarfile
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Event, Thread

import numpy as np
import pytest
from helpers import rcnn, save_image, write
from torchvision.datasets.voc import DATASET_YEAR_DICT

from rcnn.cli.launch import compose
from rcnn.data import download
from rcnn.data.formats import open_data
from rcnn.data.loading import load_dataset
from rcnn.errors import RcnnError

PIECE = 4 * download.BLOCK_BYTES
LABEL = """<annotation><folder>VOC{year}</folder><object><name>person</name>
<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>20</xmax><ymax>20</ymax></bndbox></object></annotation>"""


def write_voc(folder, year, splits, unlabelled=()):
    for split, stems in splits.items():
        write(folder / f"ImageSets/Main/{split}.txt", "\n".join(stems))
        for stem in stems:
            save_image(folder / f"JPEGImages/{stem}.jpg", seed=int(stem[-3:]))
            if stem not in unlabelled:
                write(folder / f"Annotations/{stem}.xml", LABEL.format(year=year))
    return folder


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    """This archive is between two and three pieces long."""
    splits = {"train": ["2008_000001", "2008_000002", "2008_000003"], "val": ["2009_000004"]}
    folder = write_voc(tmp_path_factory.mktemp("voc"), 2012, splits | {"trainval": splits["train"] + splits["val"]})
    write(folder / "filling", np.random.default_rng(0).bytes(2 * PIECE))
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        archive.add(folder, "VOCdevkit/VOC2012")
    assert 2 * PIECE < stream.tell() < 3 * PIECE
    return stream.getvalue()


class Mirror(BaseHTTPRequestHandler):
    """The folder in a request's path says how this server behaves."""

    def do_GET(self):
        manner, content = self.path.split("/")[1], self.server.content
        start = 0 if manner == "whole" else int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.requests.append((manner, start))
        if manner == "absent":
            return self.send_error(HTTPStatus.NOT_FOUND)
        if manner == "silent":
            return self.server.closing.wait()
        self.send_response(HTTPStatus.PARTIAL_CONTENT if start else HTTPStatus.OK)
        self.send_header("Content-Length", len(content) - start)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        piece = PIECE + 100
        end = {"cuts": start + piece, "stalls": start + piece, "dies": piece, "wrong-dies": piece}.get(manner)
        self.wfile.write((content[::-1] if manner.startswith("wrong") else content)[start:end])
        return self.server.closing.wait() if manner == "stalls" else None

    def log_message(self, *arguments):
        """Keep the tests' output free of requests."""


@pytest.fixture
def mirrors(content, monkeypatch):
    """This function makes VOC 2012's sources behave in these manners, and returns the list of requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.content, server.closing = content, Event()
        server.handle_error = lambda *_: None  # a client hangs up whenever it seeks
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def serve(*manners):
            sources = [f"http://127.0.0.1:{server.server_port}/{manner}" for manner in manners]
            archive = download.Archive("voc.tar", "trainval", hashlib.md5(content).hexdigest(), sources)
            monkeypatch.setattr(download, "ARCHIVES", {"2012": [archive]})
            if {"silent", "stalls"} & set(manners):
                monkeypatch.setattr(download, "PATIENCE_SECONDS", 1)
            server.requests = []
            return server.requests

        yield serve
        server.closing.set()
        server.shutdown()


def assert_fetched(content):
    assert len(download.fetch_voc("root", "2012").read("trainval")) == 4
    assert Path("root/voc.tar").read_bytes() == content


@pytest.mark.parametrize("manner", ["cuts", "stalls"])
def test_a_download_that_breaks_off_resumes_where_it_stopped(mirrors, content, manner):
    requests = mirrors(manner)
    assert_fetched(content)
    assert [start for _, start in requests if start] == [PIECE, 2 * PIECE]


@pytest.mark.parametrize("second", ["good", "whole"])
@pytest.mark.parametrize("first", ["absent", "silent", "dies", "wrong", "wrong-dies"])
def test_a_source_that_fails_gives_way_to_the_next(mirrors, content, first, second):
    mirrors(first, second)
    assert_fetched(content)


def test_a_failure_names_each_source_and_what_to_do_and_the_next_run_resumes(mirrors, content):
    mirrors("wrong", "absent", "dies")
    with pytest.raises(RcnnError, match=r"(?s)other bytes.*404.*dies.*put voc\.tar in root.*data=voc2012 data\.root="):
        download.fetch_voc("root", "2012")
    assert not list(Path("root").glob("[!.]*"))
    requests = mirrors("good")
    assert_fetched(content)
    assert requests[-1] == ("good", PIECE)


def test_an_archive_that_the_user_supplies_is_checked_and_never_replaced(mirrors, content):
    requests, path = mirrors("good"), write(Path("root/voc.tar"), content[:-9000])
    with pytest.raises(RcnnError, match="cut off or damaged"):
        download.fetch_voc("root", "2012")
    assert path.read_bytes() == content[:-9000]
    path.write_bytes(content)
    assert_fetched(content)
    assert not requests


def test_an_unpacking_that_was_interrupted_is_done_again(mirrors, content, monkeypatch):
    def interrupted(archive, root):
        write(root / "VOCdevkit/VOC2012/ImageSets/Main/trainval.txt", "2008_000001")
        raise KeyboardInterrupt

    mirrors("good")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(download, "extract_archive", interrupted)
        download.fetch_voc("root", "2012")
    assert_fetched(content)


def test_voc_is_fetched_once_and_the_advised_copies_need_no_download(mirrors):
    requests = mirrors("good")
    assert rcnn("fetch", "data=voc2012", "data.root=root") == 0
    Path("root/voc.tar").unlink()
    for root in ("root", "root/VOCdevkit", "root/VOCdevkit/VOC2012"):
        assert len(download.fetch_voc(root, "2012").read("train")) == 3
    assert len(requests) == 1


def test_the_archives_are_those_that_torchvision_knows_and_have_several_sources():
    ours = [archive for archives in download.ARCHIVES.values() for archive in archives]
    theirs = [DATASET_YEAR_DICT[key] for key in ("2007", "2007-test", "2010", "2012")]
    assert [(archive.name, archive.md5) for archive in ours] == [(item["filename"], item["md5"]) for item in theirs]
    assert all(len(archive.sources) > 1 for archive in ours)


@pytest.mark.parametrize(
    ("overrides", "metric"),
    [
        ("data=voc data.root=later/VOCdevkit/VOC2012", "voc12"),
        ("data.root=later/VOCdevkit", "voc12"),
        ("experiment=paper data.root=later", "voc12"),
        ("data.root=later evaluation.metric=voc07", "voc07"),
        ("data.root=both/VOC2010", "voc12"),
        ("data.root=both/VOC2007", "voc07"),
        ("data.root=both", "voc07"),
        ("data.root=own/VOC2012", "voc07"),
    ],
)
def test_the_challenges_data_is_scored_by_the_rule_of_its_year(overrides, metric, tmp_path):
    write_voc(tmp_path / "later/VOCdevkit/VOC2012", 2012, {"train": ["2007_000027"]})
    write_voc(tmp_path / "both/VOC2010", 2010, {"train": ["2009_001390"]})
    write_voc(tmp_path / "both/VOC2007", 2007, {"test": ["000001"]})
    write_voc(tmp_path / "own/VOC2012", 2012, {"train": ["photo001"]})
    assert compose(overrides.split()).evaluation.metric == metric


def test_results_for_a_later_year_are_evaluated_by_its_rule(tmp_path):
    write_voc(tmp_path / "voc", 2012, {"val": ["2008_000001", "2008_000002"]})
    write(tmp_path / "results/comp4_det_val_person.txt", "2008_000001 0.9 1 1 20 20\n")
    assert rcnn("evaluate", "results", "--data", "voc", "--split", "val", "--json", "scores.json") == 0
    assert json.loads((tmp_path / "scores.json").read_text())["map"] == 0.5  # by 11 points, it is 6/11


def test_the_partly_annotated_test_list_of_a_later_year_is_unlabelled_but_other_gaps_are_refused(tmp_path):
    stems = ["2008_000001", "2008_000004"]
    splits = {"train": ["2008_000002"], "test": stems}
    dataset = load_dataset(open_data(write_voc(tmp_path / "voc", 2012, splits, unlabelled=stems[1:])), list(splits))
    assert [(record.id, len(record.boxes)) for record in dataset.splits["test"]] == [(stem, 0) for stem in stems]
    assert any("action and layout" in note and "2008_000001.xml" in note for note in dataset.notes)

    for year, split in [(2007, "test"), (2012, "val")]:
        with pytest.raises(RcnnError, match="has no annotation file"):
            load_dataset(open_data(write_voc(tmp_path / split, year, {split: stems}, unlabelled=stems[1:])), [split])
