import re

from bs4 import BeautifulSoup

from fecam_cli.report.figures import draw
from fecam_cli.report.page import render_page
from tests.report.samples import CONTEXT, PAPER, analyses, result


def words_of(*results, figures=None):
    body = render_page(results, "Report", figures or {}).split("<body>")[1]
    return " ".join(re.sub("<[^>]*>", " ", body).split())


def test_the_first_bytes_name_the_statistics():
    page = render_page([result(identity={"statistics": "f" * 64})], "Long " * 200, {})
    assert f'<meta name="fecam-statistics" content="{"f" * 64}">'.encode() in page.encode()[:500]


def test_the_page_has_no_script_and_refers_to_no_other_file():
    page = render_page([result()], "Report", draw([result()]))
    assert page.count("<img") == 2
    assert not re.search(r'<script|url\(|@import|(src|href)="(?!data:)', page)


def test_the_headline_figures_are_labelled_under_their_classifier():
    words = words_of(result("ncm", accuracies=(90, 70, 50)))
    assert "ncm Average accuracy 70.00 %" in words
    assert "Last accuracy 50.00 %" in words


def test_published_figures_stand_beside_ours_only_when_comparable():
    beside, context = words_of(result(published=PAPER)), words_of(result(published=CONTEXT))
    assert "70.00 % Paper: 70.90" in beside
    assert "Context only" not in beside
    assert "Paper: 70.90" not in context
    assert "the backbone is pretrained" in context
    assert "FeTrIL 67.60 Context only" in context


def test_the_page_says_what_repeats_the_run_and_tells_inputs_apart():
    run = result(
        backbone="google/vit",
        settings={"seed": 1993, "amp": False, "shots": None},
        identity={"features": "c0ffee"},
        versions={"numpy": "2.3"},
        commands=["fecam fit --task 3"],
    )
    words = words_of(run)
    for fact in ("Backbone google/vit", "seed 1993 amp false", "c0ffee", "numpy 2.3"):
        assert fact in words
    assert "fecam fit --task 3" in words
    assert "shots" not in words


def test_several_results_are_compared():
    words = words_of(result(), result("joint", accuracies=(95, 90, 85), bound=True))
    assert "fecam 70.00 50.00 30.00 joint (upper bound) 90.00 85.00 7.50" in words


def marked_rows(*results):
    page = BeautifulSoup(render_page(results, "Report", {}), "html.parser")
    return {tag.parent.bdi.text: tag.text for tag in page.select("td .tag")}


def test_the_best_row_is_marked_in_words_and_an_upper_bound_never_is():
    joint = result("joint", accuracies=(99, 99, 99), bound=True)
    assert marked_rows(result("ncm", (80, 60, 40)), result(), joint) == {"fecam": "best"}
    assert marked_rows(result("a"), result("b"), joint) == {"a": "best", "b": "best"}
    steady = result("steady", (60, 60, 60))
    assert marked_rows(result(), steady) == {"fecam": "best average", "steady": "best last"}


def test_a_warning_of_some_rows_names_them_and_one_of_all_rows_comes_once():
    words = words_of(
        result("ncm", warnings=["all leak"], copies=3),
        result("tuned", warnings=["two settings tie", "all leak"], copies=3),
    )
    assert "tuned: Two settings tie." in words
    assert words.count("All leak.") == words.count("are copies of training images") == 1


def test_the_page_says_why_signed_features_have_one_map():
    figure = draw([result()], analyses(tukey_map=None))["tsne"]
    assert len(figure.axes) == 1
    assert "undefined for signed features" in words_of(result(), figures={"tsne": figure})
