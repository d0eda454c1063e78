import re
import subprocess
import sys
import zipfile

import pytest
import typer

from fecam_cli import __version__, machine
from fecam_cli.cli.commands import app
from fecam_cli.cli.reference import reference
from tests.material import ROOT


def imports(*arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_help_loads_nothing_heavy():
    assert not imports("-m", "fecam_cli", "--help") & {"numpy", "h5py", "torch"}


def test_help_lists_every_command_once_under_its_job(fecam):
    shown = fecam("--help").out
    listed = re.findall(r"(?m)^  ([a-z-]+)  ", shown.partition("Teach it your photos:")[2])
    assert sorted(listed) == sorted(typer.main.get_command(app).commands)
    assert re.search(r"Run the four stages:\n  train-base .*\n(.*\n)?  extract ", shown)


@pytest.mark.slow
def test_fit_and_evaluate_load_only_what_they_need(imported):
    for command in ("fit", "evaluate"):
        loaded = imports("-m", "fecam_cli", command)
        assert "h5py" in loaded
        assert not loaded & {"torch", "scipy", "sklearn", "matplotlib", "PIL"}
    assert "torch" not in imports("-m", "fecam_cli", "evaluate", "--report")


@pytest.mark.slow
def test_the_estimator_does_not_load_torch():
    assert "torch" not in imports("-c", "from fecam_cli import FeCAM; FeCAM().fit([[1]], [1])")


def test_output_without_a_terminal_has_no_control_codes(fecam, imported):
    outcome = fecam("run")
    assert "Last accuracy" in outcome.out
    assert not set(outcome.out + outcome.err) & {"\x1b", "\r"}


def test_wrong_usage_exits_with_2(fecam):
    assert "--gamma" in fecam("fit --gamma 1", status=2).err
    assert __version__ in fecam("--version").out


def test_the_command_reference_is_current():
    assert (ROOT / "docs/cli.md").read_text() == reference(), "run `make reference`"


@pytest.mark.slow
def test_a_wheel_holds_the_whole_package(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    files = [path for path in (ROOT / "fecam_cli").rglob("*.*") if path.suffix != ".pyc"]
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {path.relative_to(ROOT).as_posix() for path in files} <= set(wheel.namelist())


@pytest.mark.skipif(sys.platform != "linux", reason="affinity and cgroups are Linux's")
@pytest.mark.parametrize(
    ("variables", "quota", "expected"),
    [
        ({}, "max 100000", 16),
        ({"SLURM_CPUS_PER_TASK": "4"}, "max 100000", 4),
        ({}, "250000 100000", 3),
        ({"LOCAL_WORLD_SIZE": "4"}, "max 100000", 4),
    ],
)
def test_threads_follow_the_jobs_cpus(monkeypatch, tmp_path, variables, quota, expected):
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(machine.os, "environ", variables)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    (tmp_path / "cpu.max").write_text(quota)
    assert machine.threads() == expected
