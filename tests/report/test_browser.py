"""The page as headless Chromium lays it out."""

import pytest

from fecam_cli.report.figures import draw
from fecam_cli.report.formats import printable
from fecam_cli.report.page import render_page
from fecam_cli.report.results import ClassScore, Confusion, Mistake
from tests.browser import chromium
from tests.report.samples import AWKWARD_NAMES, PAPER, SHOTS, SPREAD, analyses, result

pytestmark = pytest.mark.slow

PHONE, DESKTOP = 360, 1280  # pixels
NESTED = [f"Fruit/Apple/Golden-Delicious{letter}" for letter in "abcdefghijklmnopqr"]
NESTED.append("Vegetables/Mushroom/Brown-Cap-Mushroom")
PROBE = r"""() => {
  const all = (query) => [...document.querySelectorAll(query)];
  all("details").forEach((fold) => fold.open = true);
  const brokenWords = [];
  for (const name of all(".matrix bdi, td .name")) {
    for (const node of name.childNodes) {
      for (const word of node.textContent.matchAll(/\w+/g)) {
        const range = new Range();
        range.setStart(node, word.index);
        range.setEnd(node, word.index + word[0].length);
        const lines = new Set([...range.getClientRects()].map((box) => box.top));
        if (lines.size > 1) brokenWords.push(word[0]);
      }
    }
  }
  return {
    title: document.title,
    width: document.documentElement.scrollWidth,
    names: all("td .name").map((name) => name.textContent),
    scripts: document.scripts.length,
    images: all("img").map((image) => image.naturalWidth && image.width),
    brokenWords,
    hiddenSideways: all(".scrolls").some((box) => box.scrollWidth > box.clientWidth),
  };
}"""


def awkward_result(name, **fields):
    return result(
        name,
        accuracies=[100.0, 100.0, 100.0],
        description=name,
        backbone=name,
        tasks=[AWKWARD_NAMES],
        confusions=[Confusion(label=n, predicted=n, count=1000, share=100) for n in AWKWARD_NAMES],
        settings=dict.fromkeys(AWKWARD_NAMES, name),
        identity={"statistics": AWKWARD_NAMES[1]},
        commands=AWKWARD_NAMES,
        few_shot=SHOTS,
        published=PAPER,
        **fields,
    )


def folder_result(names, **fields):
    pairs = list(zip(names, [*names[1:], names[0]], strict=True))
    return result(
        per_class=[ClassScore(label=name, samples=100, accuracy=99) for name in names],
        confusions=[Confusion(label=a, predicted=b, count=1, share=1) for a, b in pairs],
        mistakes=[
            Mistake(path=f"{a}/0.png", label=a, predicted=b, confidence=0.5, unknown=False)
            for a, b in pairs
        ],
        **fields,
    )


def pages():
    one = [awkward_result(AWKWARD_NAMES[-1])]
    many = [awkward_result(n, spread=SPREAD, seconds=1, stored_bytes=1) for n in AWKWARD_NAMES]
    return {
        "one": render_page(one, AWKWARD_NAMES[0], draw(one, analyses(AWKWARD_NAMES))),
        "many": render_page(many, AWKWARD_NAMES[0], draw(many)),
        "folder": render_page(
            [folder_result(AWKWARD_NAMES, warnings=AWKWARD_NAMES)], AWKWARD_NAMES[0], {}
        ),
        "nested": render_page([folder_result(NESTED)], "Groceries", {}),
    }


@pytest.fixture(scope="module")
def seen():
    """What the probe finds in each page at each width, from one start of the browser."""
    found = {}
    with chromium() as browser:
        tab = browser.new_page()
        for name, page in pages().items():
            tab.set_content(page)
            for width in (PHONE, DESKTOP):
                tab.set_viewport_size({"width": width, "height": 800})
                found[name, width] = tab.evaluate(PROBE)
    return found


@pytest.mark.parametrize("page", ["one", "many", "folder"])
def test_any_name_stays_text(seen, page):
    found = seen[page, PHONE]
    assert set(map(printable, AWKWARD_NAMES)) <= set(found["names"])
    assert (found["title"], found["scripts"]) == (AWKWARD_NAMES[0], 0)


@pytest.mark.parametrize("page", ["one", "many", "folder", "nested"])
def test_a_phone_never_scrolls_sideways(seen, page):
    assert seen[page, PHONE]["width"] == PHONE


@pytest.mark.parametrize(("page", "count"), [("one", 4), ("many", 1)])
def test_every_figure_loads_and_fills_a_phones_width(seen, page, count):
    assert len(seen[page, PHONE]["images"]) == count
    assert min(seen[page, PHONE]["images"]) > 0.9 * PHONE


@pytest.mark.parametrize("width", [PHONE, DESKTOP])
def test_nested_class_names_break_only_between_words(seen, width):
    assert seen["nested", width]["brokenWords"] == []


def test_the_matrix_of_19_nested_classes_is_seen_whole_on_a_desktop(seen):
    assert not seen["nested", DESKTOP]["hiddenSideways"]
