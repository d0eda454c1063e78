import matplotlib
import numpy as np
import pytest

from fecam_cli.report.figures import draw, encode
from tests.report.samples import AWKWARD_NAMES, analyses, result

pytestmark = pytest.mark.filterwarnings("error")


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_eleven_curves_are_named_and_differ_without_their_colours():
    labels = [f"method {number}" for number in range(11)]
    figures = draw([result(label) for label in labels])
    assert list(figures) == ["accuracy"]
    assert legend_of(figures["accuracy"]) == labels
    assert len({line.get_marker() for line in figures["accuracy"].axes[0].lines}) == 11


@pytest.mark.parametrize(
    ("increment", "label", "x"), [(2, "Classes seen", [4, 6, 8]), (0, "Task", [0, 1, 2])]
)
def test_curves_run_over_classes_or_for_domains_over_tasks(increment, label, x):
    axes = draw([result(increment=increment)])["accuracy"].axes[0]
    assert (axes.get_xlabel(), list(axes.lines[0].get_xdata())) == (label, x)


@pytest.mark.slow
@pytest.mark.parametrize("accuracies", [[100], [0, 0], [None, 50], [50] * 1000])
def test_the_matrix_has_a_cell_for_each_task_at_each_later_step(accuracies):
    figure = draw([result(accuracies=accuracies)])["task-matrix"]
    expected = np.tri(len(accuracies), dtype=bool) & [[a is not None] for a in accuracies]
    assert (~figure.axes[0].images[0].get_array().mask == expected).all()
    assert len(encode(figure, "svg")) < 300_000


def test_there_is_no_matrix_when_no_task_has_test_samples():
    assert list(draw([result(accuracies=[None, None])])) == ["accuracy"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "start"), [("pdf", b"%PDF"), ("png", b"\x89PNG"), ("svg", b"<?xml")]
)
def test_any_name_is_drawn_as_text_within_the_figure(kind, start):
    figures = draw([result(name) for name in AWKWARD_NAMES], analyses(AWKWARD_NAMES))
    assert legend_of(figures["accuracy"])[3:5] == AWKWARD_NAMES[3:5]
    for figure in (figures["accuracy"], figures["tsne"]):
        assert encode(figure, kind).startswith(start)
        assert figure.legends[0].get_window_extent().width < figure.bbox.width


def test_names_that_the_key_cannot_hold_are_in_the_caption():
    assert "B: 猫." in draw([result()], analyses(["cat", "猫"]))["tsne"].get_label()


def test_a_pdf_is_the_same_whatever_the_users_settings_and_has_no_type_3_font():
    plain = encode(draw([result()])["accuracy"], "pdf")
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "savefig.bbox": "tight"}):
        assert encode(draw([result()])["accuracy"], "pdf") == plain
    assert b"/Type3" not in plain
