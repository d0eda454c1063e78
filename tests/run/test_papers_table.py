"""A table of several protocols, with published figures and other tools' logs in it."""

from pathlib import Path

import numpy as np
import pytest

from fecam_cli import Run
from fecam_cli.report import figures
from fecam_cli.report.label_math import split_math
from tests.material import blobs, compile_latex, write_npz


@pytest.fixture
def two(fecam):
    """The results of two methods on a warm and on a cold start."""
    write_npz("a.npz", **blobs())
    results = {}
    for name, tasks in {"warm": "--init-cls 6 --increment 2", "cold": "--tasks 5"}.items():
        fecam(f"import a.npz --run-dir {name}")
        results[name] = fecam(f"compare --methods fecam,ncm {tasks} --run-dir {name} --json").json
    return results


def cells(fecam, line):
    lines = fecam(f"table {line} --format markdown").out.splitlines()
    rows = [
        [c.strip(" *") for c in each.split("|")[1:-1]] for each in lines if each.startswith("|")
    ]
    return [rows[0], *rows[2:]]


def test_each_method_is_one_row_and_each_protocol_a_group_of_columns(fecam, two):
    header, *rows = cells(fecam, "warm cold")
    assert header[1:] == [f"{p}: {m}" for p in ("6 + 2 × 2", "5 × 2") for m in ("Average", "Last")]
    for row, *results in zip(rows, two["warm"], two["cold"], strict=True):
        values = [each[key] for each in results for key in ("average_accuracy", "last_accuracy")]
        assert row == [results[0]["label"], *(f"{value:.2f}" for value in values)]
    assert fecam("table warm cold").err == ""
    assert fecam("table warm cold --sessions").out.count("after each session\n") == 2


def test_the_figure_has_a_panel_for_each_protocol_and_one_style_for_each_method(two):
    figure = figures.draw(Run().table(["warm", "cold"]))["accuracy"]
    assert [axes.get_title() for axes in figure.axes] == ["6 + 2 × 2", "5 × 2"]
    first, second = ([line.get_color() for line in axes.lines] for axes in figure.axes)
    assert first == second
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["fecam", "ncm"]


def test_rows_order_names_columns_and_decimals_can_be_chosen(fecam, two):
    flags = "--rows 'Means (k=1)=ncm,fecam' --columns last --decimals 0"
    assert cells(fecam, f"Warm=warm Cold=cold {flags}") == [
        ["Classifier", "Warm: Last", "Cold: Last"],
        ["Means (k=1)", *(f"{two[name][1]['last_accuracy']:.0f}" for name in two)],
        ["fecam", *(f"{two[name][0]['last_accuracy']:.0f}" for name in two)],
    ]
    assert "'fecam', 'ncm'" in fecam("table warm --rows lwf", status=2).err
    assert "choose from average" in fecam("table warm --columns best", status=2).err
    assert "one name" in fecam("table warm --rows A=ncm,A=fecam", status=2).err


def test_a_label_may_hold_a_comma_or_an_equals_sign(fecam, two):
    fecam("compare --methods fecam --gamma1 9 --init-cls 6 --increment 2 --run-dir warm")
    rows = cells(fecam, "warm --rows 'γ=9=fecam, gamma1 9,ncm'")[1:]
    assert [row[0] for row in rows] == ["γ=9", "ncm"]
    assert cells(fecam, "k=1=warm/compare.json")[1][0] == "k=1"


PUBLISHED = (
    "method,protocol,average,last,source\nLwF,6+2x2,65.4 ± 0.3,50,Li 2016\nLwF,cold,,99.5,\n"
)


@pytest.mark.parametrize(
    "text",
    [
        PUBLISHED,
        "\ufeffMethod;Protocol;Avg. accuracy (%);Last;Source\r\n"
        "LwF;6 + 2 × 2;65,4 +- 0,3;50 %;Li 2016\r\n;;;;\r\nLwF;5x2;–;99,5",
    ],
)
def test_published_figures_join_their_protocols_and_are_marked(fecam, two, text):
    Path("paper.csv").write_text(text, newline="")
    assert cells(fecam, "warm cold paper.csv")[-1] == [
        "LwF†",
        "65.40 ± 0.30",
        "50.00",
        "–",
        "99.50",
    ]
    assert (
        "† Published, and not measured here: Li 2016; paper.csv."
        in fecam("table warm cold paper.csv").out
    )
    quoted = fecam("table warm cold paper.csv --json").json[-1]
    assert (quoted["quoted_from"], quoted["protocol"]) == ("paper.csv", "5 × 2")
    assert "LwF†" in fecam("table warm cold paper.csv --sessions").out


def test_published_rows_say_how_many_exemplars_they_keep(fecam):
    Path("paper.csv").write_text('method,last,exemplars\nA,50,"2,000"\nB,40,0\nC,30,')
    assert [row[1] for row in cells(fecam, "paper.csv --columns exemplars")[1:]] == [
        "2,000",
        "0",
        "–",
    ]


def test_rows_with_fewer_seeds_than_others_are_named(fecam, two):
    fecam("compare --methods fecam --tasks 5 --seeds 1,2 --run-dir cold")
    notes = fecam("table warm cold --format markdown").out
    assert "Only 1 seed in 6 + 2 × 2: fecam, ncm." in notes
    assert "Only 1 seed in 5 × 2: ncm." in notes


def test_a_chosen_row_that_was_run_in_two_ways_is_not_dropped(fecam, two):
    fecam("compare --methods fecam --tasks 5 --gamma1 9 --run-dir cold")
    assert "'fecam=fecam, gamma1 3'" in fecam("table warm cold --rows fecam", status=2).err
    (row,) = cells(fecam, "warm cold --rows 'fecam,fecam=fecam, gamma1 9'")[1:]
    assert "–" not in row


def test_a_protocol_that_is_typed_in_several_ways_has_one_group_of_columns(fecam):
    Path("paper.csv").write_text("method,protocol,last\nA,warm,5.05E+01\nB,WARM.,60\nA,cold,40")
    header, *rows = cells(fecam, "paper.csv --columns last")
    assert header[1:] == ["warm: Last", "cold: Last"]
    assert rows == [["A†", "50.50", "40.00"], ["B†", "60.00", "–"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method,last\nLwF,50", "which protocol"),
        ("name,score\nLwF,50", "no header"),
        ("method,protocol,last\nLwF,cold,fifty", "line 2"),
        ("method,protocol,last\nLwF,cold,50,5", "more cells"),
        ("method,protocol,last\nLwF,cold,0.505", "write percentages"),
        ("method,protocol,last\nLwF,cold,50\nLwF,5x2,51", "twice"),
    ],
)
def test_published_figures_that_could_be_misread_are_refused(fecam, two, text, message):
    Path("paper.csv").write_text(text)
    assert message in fecam("table warm cold paper.csv", status=1).err


@pytest.mark.slow
def test_mathematics_in_a_name_is_set_and_all_else_stays_text(fecam, two):
    Path("paper.csv").write_text(PUBLISHED)
    rows = r"'Ours$_\alpha$=fecam,$5_a$$\input{x}$=ncm,LwF'"
    latex = fecam(f"table warm cold paper.csv --rows {rows} --format latex --figures out").out
    assert r"Ours$_\alpha$" in latex
    assert r"\input" not in latex
    assert r"\multicolumn{2}{c}{5 $\times$ 2}" in latex
    assert "Output written" in compile_latex(latex)
    assert Path("out/accuracy.pdf").exists()


@pytest.mark.parametrize(
    "label", ["$5 or $6", "$a_b_c$", "$x^$", r"$\alphabet_1$", "$_{a$", "a$_1$$"]
)
def test_what_latex_would_stop_at_is_no_mathematics(label):
    assert split_math(label) == [label]


def test_a_classifier_at_chance_is_not_bold_for_forgetting_least(fecam, imported, monkeypatch):
    monkeypatch.syspath_prepend("nowhere")
    Path("mine.py").write_text(
        "import numpy as np\nclass First:\n    classes_ = range(10)\n"
        "    def partial_fit(self, X, y): pass\n"
        "    def decision_function(self, X): return np.tile(-np.arange(10), (len(X), 1))"
    )
    out = fecam("compare --methods fecam,ncm,mine:First --format markdown").out
    (row,) = [line for line in out.splitlines() if "mine:First" in line]
    assert ("0.00" in row, "**" in row, out.count("**")) == (True, False, 6)


def test_a_bare_curve_is_read(fecam):
    Path("a.log").write_text("CNN top1 curve: [90.5]")
    assert [(r["label"], r["last_accuracy"]) for r in fecam("table a.log --json").json] == [
        ("a (CNN)", 90.5)
    ]


def mammoth_record(evaluations, **arguments):
    """A run as Mammoth's logger writes it. An evaluation has the accuracy on each task so far."""
    record = {
        "model": "er",
        "dataset": "seq-cifar10",
        "seed": 1,
        "n_epochs": 3,
        "eval_epochs": None,
    }
    record |= {"validation": None} | arguments
    record |= {f"accmean_task{i}": np.mean(each) for i, each in enumerate(evaluations, 1)}
    for i, each in enumerate(evaluations, 1):
        record |= {f"accuracy_{j}_task{i}": accuracy for j, accuracy in enumerate(each, 1)}
    return f"{record}\n"


THREE_TASKS = [[90], [60, 80], [30, 40, 80]]


@pytest.mark.parametrize(
    ("evaluations", "arguments"),
    [
        (THREE_TASKS, {"class_order": np.random.default_rng(0).permutation(100)}),
        ([[1], [90], [1, 1], [60, 80], [1, 1, 1], [30, 40, 80]], {"eval_epochs": 2}),
        ([[90], [60, 80], [1, 1, 1], [30, 40, 80]], {}),  # it resets `validation` before it writes
        ([[90], [1, 1], [60, 80], [1], [30, 40, 80]], {"eval_future": 1}),
    ],
)
def test_mammoths_extra_entries_are_not_tasks(fecam, evaluations, arguments):
    Path("logs.pyd").write_text(mammoth_record(evaluations, **arguments))
    outcome = fecam("table logs.pyd --json")
    assert [step["accuracy"] for step in outcome.json[0]["steps"]] == [90, 70, 50]
    assert ("used validation images" in outcome.err) == (len(evaluations) == 4)


def test_mammoths_task_il_file_is_named_so(fecam):
    for kind in ("class-il", "task-il"):
        Path(f"results/{kind}/seq-cifar10/er").mkdir(parents=True)
        Path(f"results/{kind}/seq-cifar10/er/logs.pyd").write_text(mammoth_record(THREE_TASKS))
    assert [row["label"] for row in fecam("table results --json").json] == ["er", "er (task-il)"]


def test_a_record_of_mammoths_that_does_not_parse_is_named(fecam):
    whole = mammoth_record(THREE_TASKS)
    Path("logs.pyd").write_text(f"{whole}{whole[:-40]}\n{mammoth_record(THREE_TASKS, seed=2)}")
    outcome = fecam("table logs.pyd --json")
    assert outcome.json[0]["spread"]["seeds"] == [1, 2]
    assert "line 2 of logs.pyd" in outcome.err
