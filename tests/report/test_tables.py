import subprocess
import sys

import pytest

from fecam_cli.report.comparisons import comparison_table
from fecam_cli.report.measures import duration, percent, size
from fecam_cli.report.tables import steps_table, summary_table
from tests.report.samples import CONTEXT, PAPER, SHOTS, SPREAD, result


def column(table, heading):
    return [row[table.header.index(heading)] for row in table.rows]


def both_tables(one):
    return summary_table(one), comparison_table([one], "Methods")


def test_there_is_a_row_for_each_step_with_a_dash_for_what_is_missing():
    assert steps_table(result(accuracies=(90, 200 / 3))).rows == [
        ["0", "4", "90.00", "99.00", "–", "90.00"],
        ["1", "6", "66.67", "99.00", "66.67", "66.67"],
    ]


def test_every_number_names_its_classifier():
    results = [result("fecam"), result("ncm")]
    for one in results:
        for table in (steps_table(one), summary_table(one)):
            assert table.title.startswith(one.label)
            assert {record["label"] for record in table.records} == {one.label}
    assert column(comparison_table(results, ""), "Classifier") == ["fecam", "ncm"]


def test_average_and_last_accuracy_are_labelled_and_explained():
    table = summary_table(result(accuracies=(90, 70, 50), few_shot=SHOTS))
    values = dict(zip(column(table, "Figure"), column(table, "Value"), strict=True))
    assert (values["Average accuracy"], values["Last accuracy"]) == ("70.00", "50.00")
    assert values["Harmonic mean"] == "32.00"
    assert len(set(column(table, "Meaning"))) == len(table.rows) == 8


def test_comparable_published_figures_stand_beside_ours():
    summary, comparison = both_tables(result(published=PAPER))
    assert column(summary, "Paper") == ["70.90", "62.10", "–", "–"]
    assert column(comparison, "Paper avg") + column(comparison, "Paper last") == ["70.90", "62.10"]


@pytest.mark.parametrize("table", both_tables(result(published=CONTEXT)))
def test_other_published_figures_are_only_context_with_the_differences(table):
    assert "70.9" not in str([table.rows, table.records])
    for words in ("Context only", "average 70.90", "the backbone is pretrained"):
        assert words in table.notes[-1]


def test_a_bound_is_labelled_as_one():
    summary, comparison = both_tables(result("joint", bound=True))
    assert "upper bound" in summary.title
    assert comparison.rows[0][0] == "joint (upper bound)"


def test_a_comparison_leaves_out_columns_that_are_empty_for_all():
    results = [result(accuracies=[90], seconds=1.25), result(accuracies=[80])]
    table = comparison_table(results, "")
    assert table.header == ["Classifier", "Average", "Last", "Time"]
    assert column(table, "Time") == ["1.2 s", "–"]


def test_several_class_orders_give_mean_and_deviation():
    table = comparison_table([result(spread=SPREAD), result(spread=SPREAD)], "")
    assert column(table, "Last") == ["50.00 ± 0.25"] * 2
    assert sum("3 class orders" in note for note in table.notes) == 1


@pytest.mark.parametrize(
    "table",
    [
        summary_table(result(published=PAPER, few_shot=SHOTS)),
        comparison_table([result("full + Tukey + shrinkage + normalization")], ""),
        comparison_table([result("joint", bound=True, seconds=12.5, stored_bytes=10**8)], ""),
    ],
)
def test_usual_tables_fit_in_80_columns(table):
    widths = [max(map(len, cells)) for cells in zip(table.header, *table.rows, strict=True)]
    assert sum(width + 3 for width in widths) <= 80


def test_numbers_round_without_a_negative_zero_or_a_fourth_digit():
    assert percent(-1e-9) == "0.00"
    assert [size(n) for n in (0, 999, 999_999, 52_500_000)] == ["0 B", "999 B", "1 MB", "52.5 MB"]
    assert [duration(s) for s in (0.031, 12.34, 1234.4)] == ["0.03 s", "12.3 s", "1234 s"]


def test_tables_load_no_heavy_library():
    code = "import sys, fecam_cli.report.tables; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"matplotlib", "jinja2", "sklearn", "rich", "torch"} & set(loaded)
