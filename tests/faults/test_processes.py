"""Faults that only real processes can show."""

import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from benchmarks import kills
from fecam_cli.store.checkpoint import read_checkpoint_header
from fecam_cli.store.transaction import sole_writer
from tests.layouts import write_class_folders
from tests.material import blobs, contents, snapshot, stored, write_npz
from tests.processes import finish, start, torchrun, wait_for

pytestmark = pytest.mark.slow

TRAIN = "train-base --dataset photos --backbone test_resnet -b 8 --no-amp --device cpu"
# fecam, but its network says when it has its tenth batch, and then waits for a signal.
PAUSING = """
import itertools, runpy, signal, sys
import timm, torch

batches = itertools.count(1)

def pause(module, _):
    if isinstance(module, timm.models.ResNet) and next(batches) == 10:
        print("Paused", file=sys.stderr, flush=True)
        signal.pause()

torch.nn.modules.module.register_module_forward_pre_hook(pause)
runpy.run_module("fecam_cli", run_name="__main__")
"""


def limited(kind, amount):
    return lambda: resource.setrlimit(kind, (amount, amount))


def test_a_kill_at_any_moment_leaves_the_old_output_or_the_new(tmp_path):
    outcomes = kills.kill_at_random(tmp_path, kills=len(kills.STAGES), seed=0)
    assert sum(outcomes.values()) == len(kills.STAGES)
    assert not [outcome for _, outcome in outcomes if outcome not in ("old", "new")]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_the_training(fecam, photos, number):
    process = start(f"{TRAIN} --epochs 100000")
    wait_for(process, "Epoch 1/")
    for _ in range(2):  # as SLURM does
        process.send_signal(number)
    assert number.name in finish(process, 128 + number)
    assert read_checkpoint_header(Path("fecam-run/training.safetensors")).epochs >= 1


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_stopped_extraction_is_never_taken_for_whole(fecam, tmp_path, tiny, number, status):
    write_class_folders(tmp_path / "photos", "ab", 30, size=8)
    extract = f"extract --dataset photos {tiny} -b 2 --device cpu"
    process = start(extract, program=("-c", PAUSING))
    wait_for(process, "Paused")
    process.send_signal(number)
    finish(process, status)
    assert "unfinished" in fecam("fit", status=1).err
    assert ("Resuming" in fecam(extract).err) == (number == signal.SIGTERM)
    assert len(stored("fecam-run/features/train.h5", "features")) == 48


def test_two_writers_take_turns_and_a_reader_does_not_wait(fecam, imported):
    fecam("fit --task 0")
    with sole_writer(imported):
        writers = [start("fit --task 2"), start("fit --task 4")]
        for writer in writers:
            wait_for(writer, "Waiting for another")
        assert "task 0" in fecam("status").out
    for writer in writers:
        finish(writer)
    assert len(fecam("evaluate --json").json["steps"]) == 5


def test_a_full_disk_gives_one_message_and_earlier_results_stay(fecam, imported):
    fecam("run")
    write_npz("other.npz", **blobs(seed=1))
    before = snapshot(imported)
    for line in ("fit --force --gamma1 5", "import other.npz --force", "evaluate --method ncm"):
        for room in (100, 2000):
            errors = finish(start(line, preexec_fn=limited(resource.RLIMIT_FSIZE, room)), 1)
            assert errors.splitlines()[-1].startswith("error: cannot write")
            assert "Exception" not in errors
            assert snapshot(imported) == before


def test_a_read_only_folder_gives_one_message_and_can_still_be_shared(fecam, imported):
    fecam("fit")
    as_user = []
    if os.geteuid() == 0:  # root may write anywhere, unless it gives that right up
        if not shutil.which("setpriv"):
            pytest.skip("root ignores permissions, and there is no setpriv")
        as_user = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    subprocess.run(["chmod", "-R", "a-w", imported], check=True)
    try:
        (line,) = finish(start("fit --force", prefix=as_user), 1).splitlines()
        assert "Permission denied" in line
        finish(start(f"run --run-dir mine --features {imported}/features", prefix=as_user))
    finally:
        subprocess.run(["chmod", "-R", "u+w", imported], check=True)


@pytest.mark.parametrize(
    ("rows", "width", "message"), [(2, 40_000, "limit of 8,192"), (60_000, 1, "limit of 50,000")]
)
def test_limits_are_refused_under_a_memory_cap(fecam, rows, width, message):
    x, y = np.zeros((rows, width), np.float32), np.arange(rows)
    write_npz("big.npz", X_train=x, y_train=y, X_test=x, y_test=y)
    assert message in finish(
        start("import big.npz", preexec_fn=limited(resource.RLIMIT_DATA, 1 << 30)), 1
    )


def test_too_many_pixels_are_refused_under_a_memory_cap(fecam, photos, tiny):
    Image.new("1", (30_000, 30_000)).save(photos / "cat/vast.png")
    process = start(
        f"add photos {tiny} --device cpu", preexec_fn=limited(resource.RLIMIT_DATA, 2 << 30)
    )
    assert "vast.png: it is above the limit" in finish(process, 1)


def test_compiling_without_a_compiler_gives_one_message(fecam, photos, tiny, tmp_path):
    bare = os.environ | {"CXX": "no-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    process = start(f"extract --dataset photos {tiny} --device cpu --compile", env=bare)
    assert "use --no-compile" in finish(process, 1).splitlines()[-1]


def test_two_shards_at_once_make_one_store(fecam, photos, tiny):
    extract = f"extract --dataset photos {tiny} -b 6 --device cpu"
    for shard in [start(f"{extract} --shard {index}/2") for index in (1, 0)]:
        finish(shard)
    fecam(f"{extract} --run-dir whole")
    assert contents("fecam-run/features/train.h5") == contents("whole/features/train.h5")


def test_torchrun_trains_and_extracts_with_two_processes(fecam, photos):
    line = f"run {TRAIN.partition(' ')[2]} --epochs 12 --augment crop"
    errors = finish(start(line, torchrun()))
    assert errors.count("Epoch 12/12") == 1
    assert read_checkpoint_header(Path("fecam-run/backbone.safetensors")).head_accuracy > 80
    assert fecam("status --json").json["next"] is None
    fecam("extract --checkpoint fecam-run/backbone.safetensors --no-amp --run-dir alone")
    shared, alone = (
        stored(f"{run}/features/test.h5", "features") for run in ("fecam-run", "alone")
    )
    assert_allclose(shared, alone, atol=1e-4)


def test_a_stopped_pair_resumes_to_the_weights_of_an_unbroken_one(fecam, photos):
    line = f"{TRAIN} --epochs 25"
    finish(start(f"{line} --run-dir unbroken", torchrun()))
    pair = start(line, torchrun())
    wait_for(pair, "Epoch 2/")
    pair.terminate()
    pair.communicate(timeout=60)
    assert pair.returncode != 0
    assert "Resuming" in finish(start(line, torchrun()))
    ours, unbroken = (
        read_checkpoint_header(Path(r, "backbone.safetensors")) for r in ("fecam-run", "unbroken")
    )
    assert ours.weights == unbroken.weights
