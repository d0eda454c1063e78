"""What was typed is used or refused, and no output lands on another."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fecam_cli.settings import Settings, show
from tests.layouts import write_class_folders
from tests.material import snapshot

pytestmark = pytest.mark.slow

RUN = Path("fecam-run")


@pytest.mark.parametrize(
    "flag",
    [
        "--distances fecam-run/stats.h5",
        "--distances fecam-run/features/../results.json",
        "--distances link.npy",
        "--distances blobs.npz",
        "--figures fecam-run/features",
    ],
)
def test_an_output_on_a_file_of_the_run_is_refused(fecam, imported, flag):
    fecam("fit")
    Path("link.npy").symlink_to(imported / "stats.h5")
    before = snapshot(".")
    assert "belongs to the run" in fecam(f"evaluate {flag}", status=2).err
    assert snapshot(".") == before


@pytest.mark.parametrize(
    ("first", "second"),
    [("evaluate", "evaluate photos"), ("compare --methods lda", "compare --methods ncm")],
)
def test_a_replaced_result_can_still_be_read(fecam, photos, tiny, first, second):
    fecam(f"extract --dataset photos {tiny}")
    fecam("fit")
    earlier = fecam(f"{first} --json").json
    err = fecam(second).err
    (kept,) = (RUN / "earlier-results").iterdir()
    assert str(kept) in err
    assert json.loads(kept.read_text()) == earlier


@pytest.mark.parametrize("power", ["0.00001", "1e-7", "0.123456789"])
def test_a_power_that_is_accepted_reads_back(fecam, imported, power):
    fecam(f"fit --tukey {power}")
    assert float(fecam("evaluate --json").json["settings"]["tukey"]) == float(power)
    assert "is current" in fecam(f"fit --tukey {power}").err


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_any_number_is_shown_as_it_can_be_typed(number):
    assert float(Settings(tukey=show(number)).tukey) == number


@pytest.mark.parametrize(
    "line",
    [
        "add photos --gamma1 5 {tiny}",
        "extract --dataset photos --dataset others",
        "add photos --label a --label b",
        "run --dataset photos {tiny} --stem small --epochs 0",
        "run --dataset photos {tiny} --figure-format png",
        "fetch --data-dir somewhere",
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(fecam, photos, tiny, line):
    err = fecam(line.format(tiny=tiny), status=2).err
    assert "no effect" in err or "more than once" in err
    assert not snapshot(RUN)


def test_weights_that_are_not_the_runs_are_refused(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    assert "nothing.pth is missing" in fecam("predict photos --checkpoint nothing.pth", 1).err


def test_a_folder_called_digits_is_the_users_own_data(fecam):
    write_class_folders(Path("digits"), ["ant", "bee", "cat", "dog"], 5)
    fecam("run --dataset ./digits --backbone test_resnet --epochs 1")
    result = fecam("evaluate --json").json
    assert sorted(name for task in result["tasks"] for name in task)[0] == "ant"
    assert "--augment cifar" in result["commands"][0]


def test_numbered_tables_do_not_make_a_folder_cub(fecam, tiny):
    write_class_folders(Path("birds/images"), ["gull", "tern"], 4)
    files = sorted(Path("birds/images").glob("*/*"))
    rows = [(k, file.relative_to("birds/images")) for k, file in enumerate(files)]
    Path("birds/images.txt").write_text("".join(f"{k} {file}\n" for k, file in rows))
    Path("birds/train_test_split.txt").write_text("".join(f"{k} {k % 2}\n" for k, _ in rows))
    outcome = fecam(f"run --dataset birds {tiny} --json")
    assert (outcome.json["dataset"], outcome.json["steps"][-1]["test_samples"]) == ("birds", 4)
    assert "cub200" not in outcome.err


def test_a_run_moves_with_the_weights_inside_it(fecam, photos, tiny_weights):
    RUN.mkdir()
    shutil.copy(tiny_weights, RUN / "mine.safetensors")
    fecam(f"run --dataset photos --backbone test_resnet --checkpoint {RUN}/mine.safetensors")
    before = fecam("predict photos/ant --json").json
    RUN.rename("moved")
    assert fecam("predict photos/ant --json --run-dir moved").json == before
    assert "Wrote" not in fecam("run --run-dir moved").err


def test_a_closed_output_gives_no_traceback(fecam, imported):
    fecam("fit")
    command = [sys.executable, "-m", "fecam_cli", "evaluate", "--csv"]
    done = subprocess.run(command, stderr=subprocess.PIPE, preexec_fn=lambda: os.close(1))
    assert done.returncode == 0, done.stderr


def test_the_next_write_clears_what_a_killed_one_left(fecam, imported):
    leftover = Path(".distances.npy.0badf00d.fecam-tmp")
    leftover.write_bytes(b"half")
    fecam("fit")
    fecam("evaluate --distances distances.npy")
    assert not leftover.exists()
