"""The page of `teach`, in Chromium."""

import re
import shutil
import signal
import threading
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

from fecam_cli import Run, progress
from fecam_cli.run.improvement import improving
from fecam_cli.store.transaction import sole_writer
from tests.browser import drop
from tests.layouts import write_heap
from tests.processes import wait_for
from tests.serving import serving

MARKUP = "<img src=x onerror=\"document.title='run'\">"


def tiles(page, prefix=""):
    return page.locator(f".tile[title^='{prefix}']" if prefix else ".tile")


def group_of(page, prefix):
    return page.locator(".group").filter(has=tiles(page, prefix))


def press(page, label):
    page.get_by_role("button", name=label, exact=True).last.click()


def expect_classes(page, **sizes):
    links = page.locator("#side a[href^='#class/']")
    expect(links.locator("bdi")).to_have_text(list(sizes))
    expect(links.locator(".count")).to_have_text(list(map(str, sizes.values())))
    expect(page.locator("#activity")).to_have_text("All saved")
    assert Run().status().images == sizes


@pytest.fixture
def taught(fecam, photos, network):
    """A run of ten ants and ten bees, and a heap with six each of those and of cats."""
    Run(**network).assign({name: photos / name for name in ("ant", "bee")})
    write_heap(Path("heap"), ["ant", "bee", "cat"], 6)


@pytest.fixture
def page(taught, teaching, open_page):
    with teaching() as server:
        page = open_page(server.address)
        expect(page.locator(".group h2")).to_contain_text(["New group 1", "ant", "bee"])
        yield page


def test_the_whole_job_from_an_empty_folder(teaching, open_page, graphs):
    Path("heap").mkdir()
    with teaching() as server:
        page = open_page(server.address)
        expect(page.locator("h1")).to_have_text("Begin with some photos")
        drop(page, write_heap(Path("first"), ["ant", "bee", "cat"], 10))
        expect(page.locator(".group:not([data-kind=unread]) .tile")).to_have_count(30)
        sizes = {}
        for name in ("ant", "bee", "cat"):
            group_of(page, name).first.locator("input").fill(name)
            page.keyboard.press("Enter")
            expect(page.locator(".toast")).to_contain_text(name)
            while tiles(page, name).count():  # any that were not in that group
                rest = tiles(page, name).count() - 1
                tiles(page, name).first.drag_to(page.locator("#side a", has_text=name))
                expect(tiles(page, name)).to_have_count(rest)
            expect_classes(page, **(sizes := sizes | {name: 10}))
        expect(page.locator("h1")).to_have_text("All photos are sorted")

        later = write_heap(Path("later"), ["ant"], 5, seed=2)
        page.set_input_files("#files", sorted(later.iterdir()))
        expect(page.locator("[data-kind=class] .tile")).to_have_count(5)
        tiles(page, "ant_0").click()
        press(page, "Accept the other 4")
        expect_classes(page, ant=14, bee=10, cat=10)
        page.locator("#selection input").fill("Bee")
        press(page, "Teach")
        expect_classes(page, ant=14, bee=11, cat=10)

        page.locator("#side a", has_text="bee").click()
        expect(page.locator("#intro")).to_contain_text("91% of 11 held out")
        page.locator("[data-kind=suspects] .tile").dblclick()
        expect(page.locator("dialog .crop")).to_have_js_property("naturalWidth", 32)
        expect(page.locator("dialog figcaption")).to_have_text(["ant"] * 6)
        page.locator("dialog input").fill("ant")
        press(page, "Teach")
        expect_classes(page, ant=15, bee=10, cat=10)

        for file, label in (("classifier", "the classifier"), ("sorted", "the folders")):
            press(page, "Download")
            with page.expect_download(timeout=120_000) as download:
                press(page, f"Download {label}")
            zipfile.ZipFile(download.value.path()).extractall()
            assert download.value.suggested_filename == f"{file}.zip"
    assert [each.label for each in Run("classifier").predict(later)] == ["ant"] * 5
    assert len(list(Path("sorted/ant").iterdir())) == 15


def test_classes_are_renamed_merged_removed_and_forgotten(page):
    group_of(page, "cat").locator("input").fill(MARKUP)
    press(page, "Teach these 6")
    expect_classes(page, **{MARKUP: 6, "ant": 10, "bee": 10})
    page.locator("#side a", has_text=MARKUP).click()
    for typed, label, sizes in [("é #1", "Rename", {"é #1": 6}), ("bee", "Merge", {"bee": 16})]:
        press(page, "Rename or merge")
        page.locator("dialog input").fill(typed)
        press(page, label)
        expect(page.locator("h1")).to_have_text(typed)
        expect_classes(page, **{"ant": 10, "bee": 10} | sizes)
    assert (page.title(), page.locator("img[src=x]").count()) == ("Teach · fecam", 0)

    press(page, "Remove")
    press(page, "Take out")
    expect_classes(page, ant=10)
    for label, sizes in [("Undo", {"bee": 16}), ("Redo", {}), ("Undo", {"bee": 16})]:
        press(page, label)
        expect_classes(page, ant=10, **sizes)
    page.locator("#side a", has_text="bee").click()
    press(page, "Remove")
    press(page, "Forget")
    expect(page.locator(".toast")).to_have_text("Forgot 'bee'.")
    expect(page.locator("#undo")).to_be_disabled()
    assert Run().classes == ["ant"]


def test_a_photo_or_the_selection_is_dragged_to_a_class(page):
    for name in ("cat_0", "cat_1"):
        tiles(page, name).click()
    tiles(page, "cat_2").drag_to(page.locator("#side a", has_text="ant"))
    expect_classes(page, ant=11, bee=10)
    tiles(page, "cat_1").drag_to(page.locator("#side a", has_text="bee"))
    expect_classes(page, ant=11, bee=12)


def test_the_keyboard_does_it_all(page):
    while not page.evaluate("document.activeElement.matches('.tile')"):
        page.keyboard.press("Tab")
    for key in ("Shift+ArrowRight", "Shift+ArrowRight", "ArrowRight", "Space"):
        page.keyboard.press(key)
    expect(page.locator("#selected")).to_have_text("4 selected")
    page.keyboard.press("n")
    expect(page.locator("#side a[href='#none'] .count")).to_have_text("4")
    expect(page.locator("#activity")).to_have_text("All saved")
    page.keyboard.press("Control+z")
    expect(page.locator("[data-kind=new] .tile")).to_have_count(6)
    expect(page.locator("#redo")).to_be_enabled()

    tiles(page, "cat").first.focus()
    for key in ("Control+a", "c", "c", "a", "t", "Enter"):
        page.keyboard.press(key)
    expect_classes(page, ant=10, bee=10, cat=6)
    page.keyboard.press("a")  # the focus has passed to the first ant
    expect_classes(page, ant=11, bee=10, cat=6)
    page.keyboard.press("Enter")
    expect(page.locator("dialog .verdict")).to_have_text("ant")
    page.keyboard.press("Escape")
    expect(page.locator(".tile:focus")).to_have_count(1)


def test_two_tabs_show_the_same_and_a_reload_keeps_the_selection(page, open_page):
    other = open_page(page.url)
    tiles(other, "cat_1").click()
    tiles(other, "ant_1").click()
    group_of(page, "ant").get_by_text("Accept these 6").click()
    expect_classes(other, ant=16, bee=10)
    other.reload()
    expect(other.locator("[aria-selected=true]")).to_have_attribute("title", "cat_1.png")


def test_new_photos_do_not_move_those_among_which_one_is_choosing(page):
    tiles(page, "cat_1").click()
    write_heap(Path("heap/more"), ["ant"], 3, seed=2)
    expect(page.locator("#refresh")).to_be_visible()
    expect(tiles(page)).to_have_count(18)
    page.keyboard.press("Escape")
    expect(tiles(page)).to_have_count(21)


def test_a_typed_name_stays_with_its_photos(page):
    group_of(page, "cat").locator("input").fill("cat")
    with page.expect_response(lambda r: "board" in r.url and len(r.json()["classes"]) == 3):
        Run().add(sorted(Path("heap").glob("cat_*")), label="gnu")
        write_heap(Path("heap"), [*[None] * 5, "fox"], 6)  # which become the first group
    expect(page.locator("#refresh")).to_be_visible()
    expect(group_of(page, "cat").locator("input")).to_have_value("cat")
    page.wait_for_event("response", lambda r: "status" in r.url and not r.json()["unread"])
    press(page, "Show the new proposals")
    expect(group_of(page, "fox").locator("input")).to_have_value("")


def test_a_button_takes_no_click_just_after_its_photos_have_changed(page):
    button = group_of(page, "bee").get_by_role("button")
    expect(button).to_have_css("pointer-events", "auto")
    page.evaluate("""() => {
        const groups = document.querySelector("#groups");
        const style = () => getComputedStyle(groups.querySelector("button"));
        const look = () => { window.seen ||= style().pointerEvents; };
        new MutationObserver(look).observe(groups, {childList: true});
    }""")
    group_of(page, "ant").get_by_text("Accept these 6").click()
    expect_classes(page, ant=16, bee=10)
    assert page.evaluate("window.seen") == "none"


def test_files_that_are_no_photos_are_named_and_the_others_are_taken(page, photos):
    Path("notes.txt").write_text("no photo")
    shutil.copy("notes.txt", "heap/<b>.jpg")
    shutil.copy("heap/ant_0.png", "heap/copy.png")
    drop(page, Path("notes.txt"), photos / "dog/000.png")
    expect(page.locator(".toast")).to_contain_text(re.compile(r"notes\.txt: .*Choose a photo"))
    expect(page.locator(".group:not([data-kind=unread]) .tile[title^='000']")).to_have_count(1)
    tiles(page, "000").click()
    for _ in range(2):  # it asks first
        press(page, "Delete")
    expect(tiles(page, "000")).to_have_count(0)
    page.get_by_text("Left out").click()
    expect(page.locator(".files li")).to_contain_text(["<b>.jpg"])
    expect(page.locator("#intro .notice")).to_contain_text("1 file with the same picture")


def test_on_a_phone_the_camera_teaches_a_class(page):
    page.set_viewport_size({"width": 360, "height": 560})
    expect(tiles(page).first).to_be_in_viewport()
    tiles(page).first.click()
    assert (
        page.evaluate("(m => m.scrollWidth - m.clientWidth)(document.querySelector('main'))") == 0
    )
    expect(page.locator("#selection")).to_be_in_viewport(ratio=1)
    press(page, "Menu")
    press(page, "Camera")
    page.get_by_label("Teach them as").fill("clock")
    press(page, "Take a photo")
    expect_classes(page, ant=10, bee=10, clock=1)


def test_improve_shows_its_progress_and_can_be_stopped(page, monkeypatch):
    is_held, improve = threading.Event(), improving.improve

    def slowly(*arguments):
        with progress.track("Training", 8, "steps", done=2) as advance:
            while not is_held.wait(0.05):
                advance(0)
        return improve(*arguments[:-1], 1e-6)

    monkeypatch.setattr(improving, "improve", slowly)
    press(page, "Improve")
    press(page, "Start")
    expect(page.locator("#banners")).to_contain_text("Training: 2 of 8 steps")
    press(page, "Accept these 6")
    expect(page.locator(".toast")).to_contain_text("busy improving")
    press(page, "Stop")
    expect(page.locator(".toast").last).to_contain_text("Stopped")
    is_held.set()
    press(page, "Improve")
    press(page, "Start")
    expect(page.locator(".toast").last).to_contain_text("stays the best")


def test_a_hung_a_stopped_and_a_restarted_server_are_named(taught, open_page):
    with serving("heap", name="teach") as server:
        page, banner = open_page(server.address), "#banners"
        expect(page.locator("[data-kind=class]")).to_have_count(2)
        page.clock.install()
        server.process.send_signal(signal.SIGSTOP)
        try:
            page.wait_for_event("request")
            page.clock.fast_forward(10_000)
            expect(page.locator(banner)).to_contain_text("does not answer")
        finally:
            server.process.send_signal(signal.SIGCONT)
        expect(page.locator(banner)).to_be_empty()
        with sole_writer(Path("fecam-run")):  # so the change is still waiting as the stop comes
            group_of(page, "ant").get_by_text("Accept these 6").click()
            expect(page.locator("#activity")).to_have_text("Saving…")
            server.process.send_signal(signal.SIGINT)
            wait_for(server.process, "Finishing the last changes")
        assert (server.process.wait(60), Run().status().images["ant"]) == (130, 16)
    expect(page.locator(banner)).to_contain_text("start it again")
    press(page, "Accept these 6")
    expect(page.locator(".toast")).to_contain_text("may not have been saved")
    with serving("--port", str(server.port), name="teach") as again:
        expect(page.locator(banner)).to_contain_text("Open the new address")
        page.reload()
        expect(page.locator("h1")).to_contain_text("does not open the page")
        expect(open_page(again.address).locator("#side a bdi")).to_have_text(["ant", "bee"])
