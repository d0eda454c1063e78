"""The pages that the commands write: their warnings, wrong answers, and lines to repeat them."""

import json
import logging
import re
import shutil
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

from fecam_cli.evaluation.baselines import lda, ranpac
from fecam_cli.evaluation.summaries import summary_of
from fecam_cli.report import figures, gallery
from fecam_cli.settings import BASELINES, LEARNERS, METHODS
from tests.layouts import write_class_folders
from tests.material import blobs, files_with, write_npz


@pytest.fixture(autouse=True)
def _no_charts(monkeypatch):
    """Charts take most of a page's time, and other tests look at them."""
    monkeypatch.setattr(figures, "draw", lambda results, analyses: {})


def read_page(path="fecam-run/report.html"):
    return BeautifulSoup(Path(path).read_text(), "html.parser")


def plain(text):
    return " ".join(text.lower().split()).rstrip(".")


def warnings_on(page):
    """The warnings that stand in the page's first section, which has the score."""
    return [plain(each.get_text(" ")) for each in page.section.select(".warnings li")]


def warnings_in(outcome):
    return [plain(each) for each in re.findall(r"^warning: (.*(?:\n  .*)*)", outcome.err, re.M)]


def commands_on(page):
    return [each.text.removeprefix("fecam ") for each in page.select("pre code")]


def test_a_folders_page_has_every_warning_beside_the_score(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    Path("photos/ant").rename("photos/ape")
    Path("photos/bee/broken.png").write_text("no picture")
    printed = warnings_in(fecam("evaluate photos --skip-broken --report"))
    assert len(printed) == 3  # broken, learned from, not taught
    assert warnings_on(read_page()) == printed


def test_the_warnings_of_earlier_stages_stay_when_the_page_is_drawn_again(fecam, photos, tiny):
    Path("photos/empty").mkdir()
    Path("photos/bee/broken.png").write_text("no picture")
    printed = warnings_in(fecam(f"run --dataset photos {tiny} --tasks 2 --skip-broken"))
    assert len(printed) >= 2
    fecam("evaluate --report")
    assert warnings_on(read_page()) == list(dict.fromkeys(printed))
    fecam("compare --methods ncm,lda --report")
    assert any("broken.png" in each for each in warnings_on(read_page("fecam-run/compare.html")))


def test_a_result_from_before_warnings_were_kept_opens_and_its_page_gets_them(fecam):
    data = blobs()
    kept = data["y_train"] < 9
    data |= {"X_train": data["X_train"][kept], "y_train": data["y_train"][kept]}
    fecam(f"import {write_npz('x.npz', **data)}")
    saved = fecam("run --tasks 3 --json").json
    for key in ("warnings", "summary", "untaught_answered", "right_but_unknown"):
        del saved[key]
    Path("fecam-run/results.json").write_text(json.dumps(saved))
    printed = warnings_in(fecam("evaluate --report"))
    assert warnings_on(read_page()) == printed != []
    assert json.loads(Path("fecam-run/results.json").read_text()) == saved


def test_a_comparisons_page_has_its_warnings_even_those_of_kept_rows(fecam, imported, monkeypatch):
    def learn_and_warn(self, x, y, learn=lda.Lda.learn):
        logging.getLogger(lda.__name__).warning("the covariance is nearly singular")
        learn(self, x, y)

    monkeypatch.setattr(lda.Lda, "learn", learn_and_warn)
    line = "compare --methods ncm,deesil,lda --seeds 1,2 --class-order natural"
    printed = set(warnings_in(fecam(f"{line} --init-cls 9 --increment 1")))
    again = set(warnings_in(fecam(f"{line} --init-cls 9 --increment 1 --report")))
    assert again < printed
    shown = warnings_on(read_page("fecam-run/compare.html"))
    assert {each.removeprefix("lda: ") for each in shown} == printed


def test_every_wrong_answer_is_on_the_page_as_a_picture_or_by_name(
    fecam, photos, tiny, monkeypatch
):
    monkeypatch.setattr(gallery, "MOST_PICTURES", 2)
    fecam(f"add photos {tiny}")
    shutil.copytree("photos/ant", "new/gnu")
    shutil.copytree("photos/bee", "new/cat")
    shutil.copytree("photos/dog", "new/dog")

    def shown(section):
        page = read_page()
        pictured = [image["alt"] for image in page.select(f"#{section} img")]
        assert len(pictured) == 2
        return sorted(pictured + [row.td.text for row in page.select(f"#{section} tbody tr")])

    def all_of(name):
        return [f"{name}/{number:03}.png" for number in range(10)]

    fecam("evaluate new --report")
    assert (shown("wrong-class"), shown("untaught")) == (all_of("cat"), all_of("gnu"))
    result = fecam("evaluate new --report --min-confidence 0.999999 --json").json
    refused = sorted(each["path"] for each in result["right_but_unknown"])
    assert shown("unknown") == refused
    assert set(refused) <= set(all_of("dog"))
    unknown_mistakes = sum(each["unknown"] for each in result["mistakes"])
    assert len(refused) + unknown_mistakes == result["unknowns"]["refused"]


def test_a_page_brings_back_no_name_or_photo_of_a_forgotten_class(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    fecam("rename fox quokka")
    fecam("forget quokka")
    shutil.copytree("photos/ant", "new/quokka")
    fecam("evaluate new --report")
    assert not files_with("fecam-run", "quokka")
    assert "Not shown: 10 images" in read_page().select_one("#untaught").text


def test_every_method_of_a_comparison_is_described(fecam, imported, monkeypatch):
    from fecam_cli.training.learners import learner_named

    monkeypatch.setattr(ranpac, "RANPAC_WIDTH", 100)
    fecam("compare --init-cls 8 --increment 2 --report")
    rows = read_page("fecam-run/compare.html").select(".methods > div")
    described = {row.dt.text.split()[0]: row.dd.contents[0].strip() for row in rows}
    assert [name for name in described if described[name]] == [*METHODS, *BASELINES]
    assert described["lda"].startswith("Linear discriminant analysis")
    assert all(summary_of(learner_named(name), is_built_in=True) for name in LEARNERS)


def test_the_command_on_a_folders_page_repeats_it_from_anywhere(fecam, photos, tiny, monkeypatch):
    fecam(f"add photos {tiny} --run-dir 'my run'")
    write_class_folders(Path("new photos"), ["ant", "bee"], 3, seed=1)
    Path("new photos/ant/broken.png").touch()
    flags = "--method ncm --min-confidence 0.9 --skip-broken --run-dir 'my run'"
    first = fecam(f"evaluate 'new photos' {flags} --report --json").json
    page = Path("my run/report.html").resolve()
    (command,) = commands_on(read_page(page))
    page.unlink()
    monkeypatch.chdir("photos")
    assert fecam(f"{command} --json").json | {"warnings": []} == first | {"warnings": []}
    assert page.exists()


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("run --task 1", "report.html"),
        ("evaluate --last", "report.html"),
        ("compare --methods ncm,lda", "compare.html"),
        ("ablate", "ablate.html"),
    ],
)
def test_the_commands_on_a_page_make_that_page_again(fecam, imported, monkeypatch, line, name):
    fecam("fit --tasks 3 --task 1")
    first = fecam(f"{line} --report --json").json
    monkeypatch.setenv("FECAM_RUN_DIR", "again")
    *earlier, last = commands_on(read_page(imported / name))
    for command in earlier:
        fecam(command)
    again = fecam(f"{last} --json").json
    assert Path("again", name).exists()
    if name == "report.html":
        first, again = [first], [again]
    assert [each["steps"] for each in again] == [each["steps"] for each in first]


@pytest.mark.slow
def test_a_page_of_frozen_and_trained_rows_has_one_command_for_all(fecam):
    write_class_folders(Path("data"), ["ant", "bee", "cat", "dog"], 5, size=8)
    training = "--dataset data --backbone resnet8 --epochs 1 --augment crop --no-amp --tasks 2"
    first = fecam(f"compare --methods fecam,lwf {training} --gamma1 7 --report --json").json
    (command,) = commands_on(read_page("fecam-run/compare.html"))
    again = fecam(f"{command} --run-dir other --json").json
    assert Path("other/compare.html").exists()
    for key in ("steps", "description"):
        assert [each[key] for each in again] == [each[key] for each in first]
