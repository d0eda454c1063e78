"""The page of `serve`, in Chromium."""

import signal
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from playwright.sync_api import expect

from fecam_cli import Run
from fecam_cli.web.server import create_app
from tests.browser import drop
from tests.serving import on_a_thread, serving

MARKUP = "<img src=x onerror=\"document.title='run'\">"


@pytest.fixture
def run(fecam, photos, network):
    (photos / "fox").rename("fox")
    run = Run(**network)
    run.add(photos)
    return run


@pytest.fixture
def page(run, open_page):
    with on_a_thread(create_app(run)) as server:
        yield open_page(server.address)


def test_an_unknown_photo_has_no_bar_and_a_second_try_gets_a_new_answer(run, page):
    page.set_input_files("input", "fox/000.png")
    expect(page.locator(".verdict")).to_contain_text("Unknown")
    expect(page.locator("meter")).to_have_count(0)
    run.add("fox", label=MARKUP)
    assert page.input_value("input") == ""  # or the browser would see no change
    page.set_input_files("input", "fox/000.png")
    expect(page.locator(".verdict").first).to_have_text(MARKUP)
    expect(page.locator("#classes bdi").last).to_have_text(MARKUP)
    assert (page.title(), page.locator("img[src=x]").count()) == ("fecam", 0)


def test_each_dropped_photo_is_shown_and_answered_whatever_its_format(page, photos):
    pillow_heif.register_heif_opener()
    Path("folder/inner").mkdir(parents=True)
    Image.open(photos / "bee/000.png").save("b.tiff")
    Image.open(photos / "cat/000.png").save("folder/inner/c.heic", quality=-1, chroma=444)
    drop(page, photos / "ant/000.png", Path("b.tiff"), Path("folder"))
    expect(page.locator(".verdict")).to_have_text(["ant", "bee", "cat"])
    expect(page.locator("li img")).to_have_count(3)
    for image in page.locator("li img").all():
        expect(image).to_have_js_property("naturalWidth", 32)


def test_what_is_no_photo_gets_its_name_the_cause_and_a_remedy(page):
    Path("notes.txt").write_text("no photo")
    Path("huge.jpg").write_bytes(np.zeros(43 << 20, np.uint8))
    Path("empty").mkdir()
    drop(page, Path("notes.txt"), Path("huge.jpg"), Path("empty"))
    expect(page.locator(".file")).to_have_text(["notes.txt", "huge.jpg", "empty"])
    causes = ["not in a known image format. Choose a photo", "43 MB, above the", "folder is empty"]
    expect(page.locator(".notice")).to_contain_text(causes)


def test_the_answer_is_in_view_on_a_small_phone(page, photos):
    page.set_viewport_size({"width": 360, "height": 560})
    for count, name in enumerate(["ant", "bee", "cat", "dog", "eel"], start=1):
        page.mouse.wheel(0, 1000)
        page.set_input_files("input", photos / name / "000.png")
        expect(page.locator(".chances")).to_have_count(count)
    expect(page.locator("li").first).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_hung_and_a_stopped_server_are_named(fecam, run, photos, graphs, open_page):
    fecam("predict fox")  # which makes the graph, so that the server needs no torch
    with serving() as server:
        page = open_page(server.address)
        page.clock.install()
        server.process.send_signal(signal.SIGSTOP)
        try:
            with page.expect_request("**/predict"):
                page.set_input_files("input", photos / "ant/000.png")
            page.clock.fast_forward(30_000)
            expect(page.locator(".notice")).to_contain_text("does not answer")
        finally:
            server.process.send_signal(signal.SIGCONT)
        page.get_by_text("Try again").click()
        expect(page.locator(".verdict")).to_have_text("ant")
    page.set_input_files("input", [photos / "ant/000.png", photos / "ant/001.png"])
    expect(page.locator(".notice")).to_contain_text(["start it again"] * 2)
