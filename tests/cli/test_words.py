"""What the commands print is true, and is understood by the people who type them."""

import json
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fecam_cli import interrupts
from fecam_cli.cli.help import EVERYDAY
from fecam_cli.cli.stopping import after_a_stop
from fecam_cli.run.studies.frozen_rows import FrozenRows
from fecam_cli.store import transaction
from tests.layouts import write_class_folders
from tests.material import snapshot

JARGON = r"(?i)recipe|tukey|moments|stage|backbone|pooled|covariance|\btasks?\b|features|scenario"


def test_the_commands_for_photos_print_no_word_of_the_method(fecam, photos, tiny):
    write_class_folders(Path("other-day"), ["ant", "bee", "gnu"], 2, seed=1)
    (photos / "dog/009.png").rename(photos / "cat/wrong.png")
    for line in (
        f"add photos {tiny} --adapt --rank 32 --layers auto",
        "add --label gnu other-day/gnu",
        "add photos",
        "remove --label cat photos/cat/wrong.png",
        "rename cat lion",
        "predict other-day",
        "sort other-day --into sorted",
        "evaluate other-day",
        "undo",
        "redo",
        "forget gnu",
        "evaluate other-day",
        "status",
    ):
        outcome = fecam(line)
        assert not re.findall(JARGON, outcome.out + outcome.err), line
    assert "fecam-pooled" in fecam("add --label gnu other-day/gnu --verbose").err


def test_photos_that_differ_only_outside_the_networks_view_are_said_to(fecam, tiny):
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(40, 160, 3), dtype=np.uint8)
    for name in "abcde":
        pixels[:, :20] = rng.integers(256, size=3)
        Image.fromarray(pixels).save(f"{name}.png")
    Image.open("a.png").save("copy.bmp")
    outcome = fecam(f"add --label wide a.png copy.bmp b.png c.png d.png e.png {tiny} --json")
    assert (outcome.json[0]["added"], outcome.json[0]["repeated"]) == (1, 5)
    assert re.search(r"sees 'b.png'.* as it sees 'a.png'.* only the middle", outcome.err)
    assert "only the middle" in fecam("add --label wide b.png").out
    whole = fecam(f"add --label wide a.png b.png {tiny} --resize 32x32 --run-dir whole --json")
    assert whole.json[0]["added"] == 2


@pytest.mark.parametrize(
    "line", ["remove --label cat photos/cat/000.png", "add --label cat spare", "combine other"]
)
def test_a_rank_that_has_cut_nothing_brings_no_warning(fecam, photos, tiny, line):
    write_class_folders(Path("spare"), ["cat"], 2, seed=1)
    for folder, run in (("photos", "fecam-run"), ("spare", "other")):
        fecam(f"add {folder} {tiny} --rank 32 --run-dir {run}")
    assert "approximate" not in fecam(line).err


@pytest.mark.parametrize(
    "line", ["add --label cat photos/dog/000.png", "rename cat dog --force", "combine other"]
)
def test_a_merge_that_makes_the_first_cut_is_exact_and_the_next_is_not(fecam, photos, tiny, line):
    fecam(f"add photos {tiny} --rank 9 --no-index")
    fecam(f"add --label cat photos/dog/000.png {tiny} --rank 9 --run-dir other")
    assert "approximate" not in fecam(line).err
    name = "dog" if "rename" in line else "cat"
    assert "approximate" in fecam(f"remove --label {name} photos/cat/000.png").err


@pytest.mark.slow
def test_a_page_follows_the_result_beside_it_and_status_says_when_both_are_old(fecam, photos, tiny):
    page = Path("fecam-run/report.html")
    fecam(f"add --label ant photos/ant {tiny}")
    fecam("evaluate photos --report")
    first = page.read_text()
    fecam("add photos")
    status = fecam("status --json").json
    assert (status["last_check"]["is_current"], status["next"]) == (False, "fecam evaluate photos")
    assert "Everything is current" not in fecam("status").out
    identity = fecam("evaluate photos --json").json["identity"]["statistics"]
    assert identity in page.read_text() != first
    assert "Everything is current" in fecam("status").out

    second = page.read_text()
    write_class_folders(Path("elsewhere"), ["ant"], 2)
    fecam("evaluate elsewhere")
    assert page.read_text() != second


@pytest.mark.slow
def test_the_page_of_a_comparison_follows_its_results(fecam, imported):
    fecam("compare --methods ncm --report")
    fecam("compare --methods mensink")
    assert "mensink" in (imported / "compare.html").read_text()


@pytest.fixture
def scored(monkeypatch):
    """Lists the rows that are scored. The third is stopped by a signal."""
    rows, score = [], FrozenRows.score_method

    def stop_at_the_third(comparison, settings):
        rows.append((comparison.settings["seed"], settings.method))
        if len(rows) == 3:
            raise interrupts.Interrupted(signal.SIGINT)
        return score(comparison, settings)

    monkeypatch.setattr(FrozenRows, "score_method", stop_at_the_third)
    return rows


def test_a_stopped_comparison_keeps_its_finished_rows(fecam, imported, scored):
    line = "compare --methods ncm,fecam --seeds 1,2 --json"
    with pytest.raises(interrupts.Interrupted) as stop:
        fecam(line)
    assert "Finished work is kept" in stop.value.outcome
    resumed = fecam(line)
    assert scored[3:] == [(2, "ncm"), (2, "fecam")]
    assert "Scoring fecam (seed 2, 4 of 4)" in resumed.err
    assert [r["steps"] for r in resumed.json] == [r["steps"] for r in fecam(f"{line} --force").json]


@pytest.mark.parametrize("change", ["--gamma1 9", "--increment 2", "--force", "forget"])
def test_a_kept_row_does_not_serve_another_comparison(fecam, imported, scored, change):
    line = "compare --methods ncm,fecam --seeds 1,2"
    fecam("fit")
    with pytest.raises(interrupts.Interrupted):
        fecam(line)
    if change == "forget":
        fecam("forget 3")
        assert not (imported / "compare-rows").exists()
    fecam(f"{line} {change.removeprefix('forget')}")
    assert len(scored[3:]) == 4


@pytest.mark.parametrize("line", ["undo", "rename dog wolf"])
def test_a_signal_that_comes_too_late_to_stop_a_change_says_so(
    fecam, photos, tiny, monkeypatch, line
):
    fecam(f"add photos {tiny}")
    fecam("rename cat lion")
    before, outcomes = snapshot("fecam-run"), []
    for moment in ("sync_tree", "sync"):  # before the change is committed, and just after
        with monkeypatch.context() as patch:
            patch.setattr(interrupts, "_received", None)
            patch.setattr(transaction, moment, lambda _: interrupts._handle(signal.SIGINT, None))
            with pytest.raises(interrupts.Interrupted) as stop:
                fecam(line)
        outcomes.append((snapshot("fecam-run") == before, "do not repeat" in stop.value.outcome))
    assert outcomes == [(True, False), (False, True)]
    assert not Path("fecam-run/.next").exists()


@pytest.mark.parametrize(
    "command", ["serve", "predict", "tune", "fit", "evaluate", "add", "export"]
)
def test_a_command_that_keeps_no_work_does_not_promise_to(command):
    assert "is kept" not in after_a_stop(command, has_changed_the_run=False, is_adapting=False)


@pytest.mark.parametrize("flag", ["--format pdf", "--figures here --figure-format jpg"])
def test_a_wrong_choice_is_refused_with_the_right_ones(fecam, imported, flag):
    assert re.match(r"error: --[a-z-]+ must be .*(csv|png)", fecam(f"run {flag}", status=2).err)


@pytest.mark.parametrize("command", EVERYDAY)
def test_help_shows_the_everyday_flags_first(fecam, command):
    everyday = (
        fecam(f"{command} --help").out.partition("Everyday options:\n")[2].partition("\n\n")[0]
    )
    shown = re.findall(r"(?m)^  --([a-z\d-]+)", everyday)
    names = ["list" if name == "show" else name.replace("_", "-") for name in EVERYDAY[command]]
    assert shown == [*names, "run-dir"]


def test_a_bundle_keeps_the_settings_that_came_from_the_toml(fecam, photos, tiny, graphs):
    fecam("init --rank 4 --tukey off")
    fecam(f"add photos {tiny}")
    fecam("bundle box")
    fecam("add --label gnu photos/cat/000.png --run-dir box")
    assert json.loads(fecam("status --json --run-dir box").out)["next"] is None
