import shutil

import pytest
from helpers import QUICK, REPO, TINY, metrics, rcnn, train
from playwright.sync_api import sync_playwright

from rcnn.reports.comparison import Comparison, find_runs

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
SECTIONS = ["Is it good enough?", "What does it miss?", "What should I do next?"]
SECTIONS += ["Average precision", "Proposal recall", "Errors", "Best detections", "Worst detections"]
SECTIONS += ["Hard-negative mining", "Time per stage", "Settings"]


@pytest.mark.skipif(not BROWSER, reason="no Chromium on the PATH")
def test_the_report_is_whole_offline_safe_and_fits_any_screen(shapes, tmp_path):
    shutil.copytree(shapes, "data")
    for path in tmp_path.glob("data/Annotations/*"):
        path.write_text(path.read_text().replace("star", "&lt;b>x&lt;/b>").replace("disc", "$_{猫$"), "utf-8")
    box = "<bndbox><xmin>5</xmin><ymin>5</ymin><xmax>40</xmax><ymax>40</ymax></bndbox>"
    more = "".join(f"<object><name>{name}</name>{box}</object>" for name in ["=1+1", *range(75)])  # for 80 classes
    path = tmp_path / f"data/Annotations/{(tmp_path / 'data/ImageSets/Main/test.txt').read_text().split()[0]}.xml"
    path.write_text(path.read_text("utf-8").replace("</annotation>", f"{more}</annotation>"), "utf-8")
    train(tmp_path / "run", "data=voc", "data.root=data", "finetune.steps=0", base=QUICK)
    url, requests, messages = (tmp_path / "run/report.html").as_uri(), [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        page.on("pageerror", lambda error: messages.append(error))
        page.goto(url)
        assert page.locator("h2").all_inner_texts() == SECTIONS
        assert "<b>x</b>" in page.locator("td").all_inner_texts() and not page.locator("b").count()
        assert {"<b>x</b>", "=1+1"} <= set(page.locator(".confusion th").all_inner_texts())
        assert page.locator(".confusion tr").count() == 82
        assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 18
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert not messages and [request for request in requests if not request.startswith("data:")] == [url]


def last_row(run):
    comparison = Comparison(find_runs([run]))
    return dict(zip(comparison.header, comparison.rows[-1], strict=True))


def test_cocos_ap_stands_beside_map(run_dir, shapes, capsys):
    figures, page = metrics(run_dir), (run_dir / "report.html").read_text("utf-8")
    ap = f"{figures['coco']['ap']:.3f}"
    assert figures["metric"] == "voc07" and figures["val"]["coco"].keys() == figures["coco"].keys()
    assert f"<strong>COCO AP {ap}</strong>" in page and f"<td>COCO AP</td><td>{ap}</td>" in page
    assert "95% interval" in page and last_row(run_dir)["± 95%"] is not None
    assert list(last_row(run_dir).items())[-1] == ("test COCO AP", figures["coco"]["ap"])
    assert last_row(REPO / "tests/stored/format-1")["test COCO AP"] is None

    capsys.readouterr()
    assert rcnn("evaluate", run_dir, "--data", shapes) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "COCO" in line]
    assert rows[0] == ["COCO", "AP", ap] and len(rows) == 6


def test_a_map_by_cocos_metric_is_not_given_the_interval_of_iou_one_half(run_dir, tmp_path):
    run = tmp_path / "run"
    train(run, "evaluation.metric=coco", base=TINY)
    assert "interval of" not in (run / "report.html").read_text("utf-8")
    assert last_row(run)["± 95%"] is None
    coco, voc = find_runs([run, run_dir])
    assert coco.test_ids == voc.test_ids and coco.margin_of_gap(voc) is None
