"""The commands for people with a GPU, in miniature."""

import re
import subprocess
import sys

import pytest

from tests.layouts import cifar100
from tests.material import ROOT

pytestmark = pytest.mark.slow


def run(module, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_the_gpu_command_sets_each_stage_beside_its_peer():
    out = run("gpu", "--miniature").stdout
    assert out.count("times as fast") == 3
    assert "MISSED" not in out


def test_the_papers_training_goes_on_in_pieces_and_ends_beside_its_figure(tmp_path):
    flags = ["--data-dir", cifar100(tmp_path, 4), "--run-dir", tmp_path / "run"]
    flags += ["--init-cls", 2, "--increment", 1, "--epochs", 2]
    assert "Not finished" in run("paper", "--minutes", 0.01, *flags).stdout
    out = run("paper", "--minutes", 5, *flags).stdout
    assert re.search(r"Average accuracy: \d+\.\d, and 70\.9 in the paper", out)
    assert "Not comparable, as --epochs is 2, not 200" in out
