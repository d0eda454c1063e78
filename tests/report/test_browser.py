"""The page as headless Chromium lays it out."""

import html
import json
import re

import pytest

from fecam_cli.report.figures import draw
from fecam_cli.report.formats import printable
from fecam_cli.report.page import render_page
from fecam_cli.report.results import Confusion
from tests.browser import dump_dom
from tests.report.samples import AWKWARD_NAMES, PAPER, SHOTS, SPREAD, analyses, result

pytestmark = pytest.mark.slow

PHONE = 360  # pixels
# A frame can be narrower than a headless window, and keeps this script out of the page itself.
PROBE = """<script>
onload = () => {
  const seen = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument, all = (query) => [...page.querySelectorAll(query)];
    all("details").forEach((fold) => fold.open = true);
    seen[frame.name] = {
      title: page.title,
      width: page.documentElement.scrollWidth,
      cells: all("td").map((cell) => cell.textContent),
      scripts: page.scripts.length,
      images: all("img").map((image) => image.naturalWidth && image.width),
    };
  }
  document.body.textContent = JSON.stringify(seen);
};
</script>"""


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


def pages():
    one = [awkward_result(AWKWARD_NAMES[-1])]
    many = [awkward_result(n, spread=SPREAD, seconds=1, stored_bytes=1) for n in AWKWARD_NAMES]
    return {
        "one": render_page(one, AWKWARD_NAMES[0], draw(one, analyses(AWKWARD_NAMES))),
        "many": render_page(many, AWKWARD_NAMES[0], draw(many)),
    }


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What the probe finds in each page, from one start of the browser."""
    folder, frames = tmp_path_factory.mktemp("pages"), ""
    for name, page in pages().items():
        (folder / f"{name}.html").write_text(page, encoding="utf-8")
        frames += f'<iframe name="{name}" src="{name}.html" width="{PHONE}"></iframe>'
    probe = folder / "probe.html"
    probe.write_text(PROBE + frames, encoding="utf-8")
    dom = dump_dom(probe.as_uri(), folder)
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))


@pytest.mark.parametrize("page", ["one", "many"])
def test_any_name_stays_text(seen, page):
    assert set(map(printable, AWKWARD_NAMES)) <= set(seen[page]["cells"])
    assert (seen[page]["title"], seen[page]["scripts"]) == (AWKWARD_NAMES[0], 0)


@pytest.mark.parametrize("page", ["one", "many"])
def test_a_phone_never_scrolls_sideways(seen, page):
    assert seen[page]["width"] == PHONE


@pytest.mark.parametrize(("page", "count"), [("one", 4), ("many", 1)])
def test_every_figure_loads_and_fills_a_phones_width(seen, page, count):
    assert len(seen[page]["images"]) == count
    assert min(seen[page]["images"]) > 0.9 * PHONE
