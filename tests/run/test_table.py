from pathlib import Path
from statistics import mean, stdev

import pytest

from tests.layouts import write_class_folders
from tests.material import blobs, pycil_log, write_npz


@pytest.fixture
def fitted(fecam):
    """Makes a run on one set of features, and gives its result."""
    write_npz("a.npz", **blobs())

    def run(name, flags=""):
        fecam(f"import a.npz --run-dir {name}")
        return fecam(f"run --run-dir {name} --json {flags}").json

    return run


def rows(fecam, sources):
    return {row["label"]: row for row in fecam(f"table {sources} --json").json}


@pytest.mark.slow
def test_runs_that_differ_only_in_seed_become_one_row(fecam, fitted):
    averages = [fitted(f"s{seed}", f"--seed {seed}")["average_accuracy"] for seed in (1, 2, 3)]
    outcome = fecam("table s1 s2 s3 s1 --json --figures out")
    (row,) = outcome.json
    assert row["average_accuracy"] == pytest.approx(mean(averages))
    assert row["spread"]["average_accuracy"] == pytest.approx(stdev(averages))
    assert [each["average_accuracy"] for each in row["per_seed"]] == averages
    assert "warning" not in outcome.err
    assert Path("out/accuracy.pdf").exists()
    assert f"{mean(averages):.2f} ± {stdev(averages):.2f}" in fecam("table s1 s2 s3").out


def test_runs_with_other_settings_stay_apart_and_say_how(fecam, fitted):
    fitted("a", "--seed 1 --gamma1 4")
    fitted("b", "--seed 2 --gamma1 9")
    assert list(rows(fecam, "a b")) == ["fecam, gamma1 4", "fecam, gamma1 9"]
    assert list(rows(fecam, "Weak=a Strong=b")) == ["Weak", "Strong"]


@pytest.mark.parametrize(
    ("flags", "what"), [("--init-cls 2", "tasks"), ("--seed 2", "class order")]
)
def test_rows_that_cannot_be_compared_are_warned_of(fecam, fitted, flags, what):
    fitted("a")
    fitted("b", f"{flags} --method ncm")
    assert f"the rows differ in their {what}" in fecam("table a b").err


def test_other_data_and_another_backbone_are_warned_of(fecam, fitted):
    fitted("a")
    Path("a.log").write_text(pycil_log())
    warnings = fecam("table a a.log").err
    assert "differ in their data set" in warnings
    assert "differ in their backbone" in warnings


def test_a_run_that_stopped_early_is_marked_and_not_averaged_in(fecam, fitted):
    whole = fitted("a", "--seed 1")
    fitted("b", "--seed 2 --task 2")
    assert fecam("table a b --json").json[0]["last_accuracy"] == whole["last_accuracy"]
    assert "fecam (stopped early: 3 of 6 tasks)" in fecam("table a b").out


def test_a_comparison_brings_its_rows_with_their_seeds(fecam, imported):
    compared = fecam("compare --methods fecam,ncm --seeds 1,2 --json").json
    for ours, theirs in zip(fecam("table --json").json, compared, strict=True):
        assert (ours["steps"], ours["spread"]) == (theirs["steps"], theirs["spread"])


def test_each_curve_of_a_log_is_a_row(fecam):
    curves = {"CNN": [90.5, 81.25], "NME": [91, 83], "FeCAM": [92, 85]}
    Path("a.log").write_text(pycil_log(curves))
    found = rows(fecam, "a.log")
    assert {label: (r["average_accuracy"], r["last_accuracy"]) for label, r in found.items()} == {
        f"simplecil ({name})": (mean(curve), curve[-1]) for name, curve in curves.items()
    }
    assert found["simplecil (CNN)"]["class_order"] == [3, 0, 2, 1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_runs_appended_to_one_log_are_told_apart(fecam, encoding):
    runs = [{"CNN": ["np.float64(90.0)", "np.float64(80.0)"]}, {"CNN": [50]}, {"CNN": [92, 84]}]
    text = "".join(pycil_log(curves, seed=seed) for seed, curves in enumerate(runs))
    Path("a.log").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    whole, stopped = fecam("table a.log --json").json
    assert (whole["last_accuracy"], whole["spread"]["seeds"]) == (82, [0, 2])
    assert (stopped["last_accuracy"], stopped["pending_tasks"]) == (50, 1)


def test_a_folder_of_logs_is_searched(fecam):
    for seed in (1, 2):
        Path(f"logs/simplecil/{seed}").mkdir(parents=True)
        Path(f"logs/simplecil/{seed}/a.log").write_text(pycil_log(seed=seed))
    assert rows(fecam, "logs")["simplecil (CNN)"]["spread"]["seeds"] == [1, 2]


def test_mammoths_log_is_read_without_running_it(fecam):
    line = (
        "{'model': 'derpp', 'dataset': 'seq-cifar100', 'seed': %d, 'device': device(type='cuda'), "
        "'notes': open('ran', 'w'), 'accmean_task1': np.float64(90.0), 'accmean_task2': %s, "
        "'accuracy_1_task1': 90.0, 'accuracy_1_task2': 50.0, 'accuracy_2_task2': 90.0}\n"
    )
    Path("logs.pyd").write_text(line % (1, 70.0) + "  \n" + line % (2, 72.0) + "  ")
    row = rows(fecam, "logs.pyd")["derpp"]
    assert (row["dataset"], row["last_accuracy"], row["forgetting"]) == ("cifar100", 71, 40)
    assert not Path("ran").exists()


def test_a_source_without_results_is_refused(fecam, imported):
    Path("empty.log").write_text("Traceback")
    assert "found no results in empty.log" in fecam("table empty.log", status=1).err
    assert "does not exist" in fecam("table missing", status=1).err
    assert "fecam evaluate" in fecam("table", status=1).err


@pytest.mark.parametrize(
    "key",
    ["prefix", "K", "start_lr", "accum_steps", "ffn"],
)
def test_any_setting_in_a_log_tells_experiments_apart(fecam, key):
    values = ("{'rank': 4}", "{'rank': 8}")
    Path("a.log").write_text("".join(pycil_log(seed=k, **{key: v}) for k, v in enumerate(values)))
    assert len(rows(fecam, "a.log")) == 2
    assert f"a mean over runs that differ in '{key}'" in fecam("table Ours=a.log").err


def test_seeds_that_differ_only_in_a_place_are_joined_aloud(fecam):
    Path("a.log").write_text("".join(pycil_log(seed=k, model_path=f"out/{k}") for k in (1, 2)))
    outcome = fecam("table a.log --json")
    assert (len(outcome.json), "differ in 'model_path'" in outcome.err) == (1, True)


def test_a_seed_that_was_run_twice_is_not_averaged_with_itself(fecam):
    Path("a.log").write_text(pycil_log({"CNN": [90, 80]}) + pycil_log({"CNN": [91, 82]}))
    outcome = fecam("table a.log --json")
    assert [row["last_accuracy"] for row in outcome.json] == [82, 80]
    assert "seed 1993 twice" in outcome.err


def test_other_data_of_the_same_name_is_not_averaged_in(fecam, tiny):
    for seed, names in ((1, "abcd"), (2, "wxyz")):
        write_class_folders(Path(f"{seed}/data"), names, 5)
        fecam(f"run --dataset {seed}/data {tiny} --seed {seed} --run-dir runs/{seed}")
    outcome = fecam("table runs --json")
    assert (len(outcome.json), "though it has one name" in outcome.err) == (2, True)


def test_few_shot_rows_are_shown_as_such_and_compete_apart(fecam, fitted):
    fitted("a")
    fitted("b", "--shots 2")
    outcome = fecam("table X=a X=b --format markdown")
    assert ("2 shots: Last" in outcome.out, "**" in outcome.out) == (True, False)
    apart = fecam("table X=a Y=b")
    assert ("Shots" in apart.out, "(all shots) against" in apart.err) == (True, True)


def test_a_run_and_a_log_compete_though_they_name_the_data_differently(fecam, fitted):
    fitted("a")
    Path("a.log").write_text(pycil_log({"CNN": [100, 100]}))
    assert "**100.00**" in fecam("table a a.log --format markdown").out


def test_a_resumed_log_keeps_its_tasks_in_their_places(fecam):
    head, tail = pycil_log({"CNN": [90, 80]}).split("Learning on 2-4")
    text = head.partition("Learning")[0] + "Learning on 2-4" + tail.replace("90, ", "")
    Path("a.log").write_text(text)
    outcome = fecam("table a.log --json")
    assert [(s["classes"], s["accuracy"]) for s in outcome.json[0]["steps"]] == [(2, None), (4, 80)]
    assert "lacks some tasks" in outcome.err


def test_a_mammoth_run_with_fewer_tasks_has_not_stopped_early(fecam):
    short = {"model": "er", "n_tasks": 1, "accmean_task1": 90}
    Path("logs.pyd").write_text(f"{short}\n{short | {'n_tasks': 2, 'accmean_task2': 70}}")
    outcome = fecam("table logs.pyd")
    assert ("stopped" in outcome.out, "2 tasks" in outcome.out) == (False, True)
