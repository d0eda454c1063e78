import csv
import html
import io

import pytest
from markdown_it import MarkdownIt

from fecam_cli.errors import UsageError
from fecam_cli.report.comparisons import comparison_table
from fecam_cli.report.formats import Table, printable
from fecam_cli.report.rendering import render
from fecam_cli.report.tables import steps_table, summary_table
from tests.report.samples import AWKWARD_NAMES, SPREAD, result


def naming(name, distance="-1.50"):
    return Table("Predictions", ["label", "distance"], [[name, distance]], [False, True])


def read_csv(*tables):
    return list(csv.DictReader(io.StringIO(render(tables, "csv"))))


def test_controls_and_direction_overrides_become_visible():
    assert printable("a\x1b[2J\n\x9b\u202e\udcff") == r"a\x1b[2J\n\x9b\u202e\udcff"


def test_other_scripts_and_their_joiners_are_left_alone():
    text = "猫 می\u200cخواهم 👩\u200d🔬 C:\\photos"
    assert printable(text) == text


def test_csv_holds_only_the_first_table():
    rows = read_csv(steps_table(result()), summary_table(result()))
    assert [float(row["accuracy"]) for row in rows] == [90, 70, 50]
    assert rows[0]["old"] == ""


def test_csv_gives_deviation_seconds_and_bytes_as_plain_numbers():
    results = [result(spread=SPREAD, seconds=1.5, stored_bytes=1_234_567), result(bound=True)]
    full, bare = read_csv(comparison_table(results, "Methods"))
    keys = ("last_accuracy", "last_accuracy_std", "backward_transfer", "seconds", "stored_bytes")
    assert [float(full[key]) for key in keys] == [50, 0.25, -30, 1.5, 1_234_567]
    assert (bare["seconds"], bare["upper_bound"]) == ("", "1")


@pytest.mark.parametrize("name", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1"])
def test_csv_keeps_a_spreadsheet_from_running_a_name(name):
    assert read_csv(naming(name)) == [{"label": f"'{name}", "distance": "-1.50"}]


@pytest.mark.parametrize("name", ["-1", 'a, "b"', "–"])
def test_csv_leaves_harmless_names_as_they_are(name):
    assert read_csv(naming(name, "–")) == [{"label": name, "distance": ""}]


@pytest.mark.parametrize("name", [*AWKWARD_NAMES, "a|b", "*a* `b` [c](d) ~~e~~", "a\\|b\\"])
def test_a_markdown_reader_sees_a_name_as_text(name):
    page = (
        MarkdownIt().enable(["table", "strikethrough"]).render(render([naming(name)], "markdown"))
    )
    cell = page.split("<td")[1].removeprefix(">").removesuffix("</td>\n")
    assert "<" not in cell
    assert html.unescape(cell) == printable(name)


@pytest.mark.parametrize(
    ("name", "escaped"),
    [
        ("50% a_b & #1", r"50\% a\_b \& \#1"),
        (r"\input{x}$", r"\textbackslash{}input\{x\}\$"),
        ("[1]^~", r"{[}1{]}\textasciicircum{}\textasciitilde{}"),
        ("--γ ± 1", r"-{}-$\gamma$ $\pm$ 1"),
    ],
)
def test_latex_sees_a_name_as_text(name, escaped):
    assert rf"{escaped} &  $-$1.50 \\" in render([naming(name)], "latex")


def test_latex_has_booktabs_rules_for_each_table():
    text = render([steps_table(result()), summary_table(result())], "latex")
    assert [text.count(rule) for rule in (r"\toprule", r"\midrule", r"\bottomrule")] == [2, 2, 2]
    assert r"\begin{tabular}{lrl}" in text


def test_an_unknown_format_is_refused_with_the_choices():
    with pytest.raises(UsageError, match="'csv', 'markdown', 'latex'"):
        render([], "xlsx")
