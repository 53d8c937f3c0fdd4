import shutil

import pytest
from helpers import QUICK, train
from playwright.sync_api import sync_playwright

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
SECTIONS = ["Average precision", "Proposal recall", "Errors", "Best detections", "Worst detections"]
SECTIONS += ["Hard-negative mining", "Time per stage", "Settings"]


@pytest.mark.skipif(not BROWSER, reason="no Chromium on the PATH")
def test_the_report_is_whole_offline_safe_and_fits_any_screen(shapes, tmp_path):
    shutil.copytree(shapes, "data")
    for path in tmp_path.glob("data/Annotations/*"):
        path.write_text(path.read_text().replace("star", "&lt;b>x&lt;/b>").replace("disc", "$_{猫$"), "utf-8")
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
        assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 12
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert not messages and [request for request in requests if not request.startswith("data:")] == [url]
