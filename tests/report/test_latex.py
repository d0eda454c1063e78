"""Tables that go into a paper as they are."""

import re

import numpy as np
import pytest

from fecam_cli.report.comparisons import comparison_table, sessions_table
from fecam_cli.report.rendering import render
from fecam_cli.report.tables import steps_table, summary_table
from tests.material import compile_latex
from tests.report.samples import AWKWARD_NAMES, CONTEXT, PAPER, SHOTS, SPREAD, result


def bold(results, make=comparison_table):
    return re.findall(r"\\textbf\{(.*?)\}", render([make(results, "")], "latex"))


def test_the_best_of_each_column_is_bold_and_least_forgetting_is_best():
    assert bold([result("a", (90, 70)), result("b", (60, 55))]) == ["80.00", "70.00", "5.00"]


def test_bounds_and_unfinished_runs_do_not_compete():
    others = [result("joint", (99, 99), bound=True), result("c", (98, 98), pending_tasks=1)]
    assert bold([result("a", (90, 80)), result("b", (70, 40)), *others]) == [
        "85.00",
        "80.00",
        "10.00",
    ]


def test_the_table_of_sessions_has_a_column_for_each():
    results = [result("a", (90, 70, 50)), result("b", (80, 75, 60))]
    table = sessions_table(results, "")
    assert table.header == ["Classifier", "4", "6", "8", "Average", "Drop"]
    assert table.rows[0] == ["a", "90.00", "70.00", "50.00", "70.00", "40.00"]
    assert bold(results, sessions_table) == ["90.00", "75.00", "60.00", "71.67", "20.00"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "preamble",
    ["", r"\usepackage{graphicx}", r"\usepackage{graphicx}\setlength{\textwidth}{230pt}"],
)
def test_every_table_compiles_and_with_graphicx_fits_the_text(tmp_path, monkeypatch, preamble):
    monkeypatch.chdir(tmp_path)
    full = {"spread": SPREAD, "few_shot": SHOTS, "seconds": 12.5, "stored_bytes": 10**8}
    rich = [result("fecam-diagonal", published=each, **full) for each in (PAPER, CONTEXT)]
    names = [result(name[:60].replace("W", "w")) for name in AWKWARD_NAMES]
    tables = [steps_table(rich[0]), summary_table(rich[0]), comparison_table(rich, "100% of a_b")]
    tables.append(comparison_table(names, "Names"))
    for sessions in (6, 9, 11, 12, 21, 51):
        curves = [result(n, np.linspace(99, 50, sessions)) for n in ("fecam-pooled", "ncm")]
        tables.append(sessions_table(curves, "Sessions"))
    assert "Output written" in compile_latex(render(tables, "latex"), preamble)


@pytest.mark.parametrize(("sessions", "bands"), [(11, 1), (21, 2), (51, 4)])
def test_only_a_table_of_very_many_sessions_is_set_in_bands(sessions, bands):
    curves = [result(name, np.linspace(99, 50, sessions)) for name in ("fecam-pooled", "ncm")]
    latex = render([sessions_table(curves, "")], "latex")
    assert latex.count(r"\toprule") == latex.count("fecam-pooled") == bands
    assert latex.count("&") == 3 * (sessions + 2)
