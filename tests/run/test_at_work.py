"""`predict` in a pipe, the cached graph, and a run that is handed over."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distribution, packages_distributions
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image

from fecam_cli.errors import GraphError
from fecam_cli.run.bundle_program import REQUIREMENTS
from tests.layouts import write_class_folders
from tests.material import ROOT, snapshot
from tests.serving import FECAM, serving

pytestmark = pytest.mark.slow


@pytest.fixture
def run(fecam, photos, tiny, graphs):
    fecam(f"add photos {tiny}")
    fecam("predict photos/cat/000.png")


def piped(data, *flags):
    return subprocess.run([*FECAM, "predict", *flags], input=data, capture_output=True, timeout=120)


def test_paths_come_from_standard_input_as_tools_write_them(run, photos):
    shutil.copy(photos / "dog/000.png", "é .png")
    lines = '\ufeffphotos/cat/000.png\r\n\r\n"é .png" \rphotos/ant\nphotos/bee/000.png'.encode()
    labels = ["cat", "dog", *["ant"] * 10, "bee"]
    assert [each["label"] for each in json.loads(piped(lines, "--json").stdout)] == labels
    assert [
        json.loads(s)["label"] for s in piped(lines, "-", "--jsonl").stdout.splitlines()
    ] == labels
    assert piped(b"", "--json").stdout.strip() == b"[]"
    assert b"UTF-16" in piped("photos/ant".encode("utf-16"), "--jsonl").stderr


def test_each_line_is_answered_before_the_next_comes(fecam, run):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*FECAM, "predict", "--jsonl"], text=True, **pipes) as process:

        def label(path):
            print(path, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())["label"]

        assert label("photos/cat/000.png") == "cat"
        fecam("rename cat lion")
        assert label("photos/cat/000.png") == "lion"
        print("nowhere.png", file=process.stdin, flush=True)
        assert process.wait(60) == 1  # though its input is still open
        assert "--skip-broken" in process.stderr.read()
    done = piped(b"nowhere.png\nphotos/dog/000.png", "--jsonl", "--skip-broken")
    missing, found = map(json.loads, done.stdout.splitlines())
    assert (missing["path"], found["label"], done.returncode) == ("nowhere.png", "dog", 0)


def test_the_graph_gives_torchs_distances_and_leaves_the_run_alone(fecam, run, graphs, monkeypatch):
    def distances():
        rows = fecam("predict photos --top 6 --json").json
        return [each["distance"] for row in rows for each in row["top"]]

    before, from_graph = snapshot("fecam-run"), distances()
    monkeypatch.setenv("FECAM_GRAPH_DIR", "off")
    assert from_graph == pytest.approx(distances(), rel=1e-3)
    assert snapshot("fecam-run") == before


@pytest.mark.parametrize("line", ["predict photos", "add --label gnu more/gnu"])
def test_a_run_with_a_graph_answers_and_learns_without_torch(run, line):
    write_class_folders(Path("more"), ["gnu"], 2, seed=5)
    command = [sys.executable, "-X", "importtime", *FECAM[1:], *line.split()]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not re.search(r"\| +(torch|timm|sklearn|scipy|matplotlib)$", loaded, re.MULTILINE)


def test_a_damaged_graph_is_made_again_and_a_failure_is_not_repeated(
    fecam, run, graphs, monkeypatch
):
    shutil.copytree(graphs, "own")
    monkeypatch.setenv("FECAM_GRAPH_DIR", "own")
    for file in Path("own").glob("*.onnx"):
        file.write_bytes(file.read_bytes()[:999])

    def refuse(backbone):
        raise GraphError("torch cannot export this backbone")

    monkeypatch.setattr("fecam_cli.features.onnx_graph.serialize_backbone", refuse)
    assert "running the network in torch" in fecam("predict photos/cat").err
    assert "graph" not in fecam("predict photos/cat").err
    assert "a machine with torch" in fecam("bundle out", status=1).err
    monkeypatch.setenv("FECAM_GRAPH_DIR", "photos/cat/000.png/no-folder")
    assert "cannot write" in fecam("predict photos/cat").err


def _with_requirements(names):
    found, waiting = set(), list(map(canonicalize_name, names))
    while waiting:
        found.add(name := waiting.pop())
        needs = map(Requirement, distribution(name).requires or ())
        active = (need for need in needs if not need.marker or need.marker.evaluate({"extra": ""}))
        waiting += {canonicalize_name(need.name) for need in active} - found
    return found


@pytest.fixture
def lean_python(tmp_path):
    """A Python that finds only the packages that a bundle asks for, and theirs, but no fecam."""
    allowed = _with_requirements([each.partition(">")[0] for each in REQUIREMENTS])
    (site := tmp_path / "site").mkdir()
    installed = Path(np.__file__).parents[1]
    for module, owners in packages_distributions().items():
        if allowed.intersection(map(canonicalize_name, owners)):
            for path in (installed / module, installed / f"{module}.py"):
                if path.exists():
                    (site / path.name).symlink_to(path)
    assert not (site / "torch").exists()
    empty = {
        "HOME": tmp_path,
        "HF_HOME": tmp_path,
        "FECAM_GRAPH_DIR": tmp_path / "none",
        "PYTHONPATH": site,
    }
    return ["env", *(f"{name}={value}" for name, value in empty.items()), sys.executable, "-S"]


def test_an_engineers_day(fecam, photos, tiny, graphs, lean_python):
    """Add, see a wrong label, remove it, meet a foreign photo, serve, add, and hand over."""
    (photos / "fox").rename("fox")
    (photos / "dog/009.png").rename(photos / "cat/wrong.png")
    assert "photos/cat/wrong.png" in fecam(f"add photos {tiny}").out
    fecam("remove --label cat photos/cat/wrong.png")
    assert fecam("status --json").json["images"]["cat"] == 10
    Image.fromarray((np.indices((32, 32)).sum(axis=0) % 2 * 255).astype(np.uint8)).save("wall.png")
    assert fecam("predict wall.png --json").json[0]["unknown"]

    fox = Path("fox/000.png").read_bytes()
    with serving() as server:
        assert server.ask("/predict", fox)[1]["label"] != "fox"
        fecam("add --label fox fox")
        expected = server.ask("/predict", fox)[1]
    assert (expected["label"], expected["unknown"]) == ("fox", False)

    fecam("bundle handed")
    assert "exists already" in fecam("bundle handed", status=2).err
    os.renames("fecam-run", "elsewhere/run")

    def lean(*arguments, **options):
        return subprocess.run([*lean_python, *arguments], capture_output=True, text=True, **options)

    program, readme = "handed/fecam.pyz", Path("handed/README.md").read_text()
    assert re.search(r"right on \d+% of 59 taught photos", readme)
    assert re.search(r"\| fox +\| +10 \|", readme)
    done = lean(program, "predict", "fox", "--run-dir", "elsewhere/run")
    assert f"`python {program} bundle" in done.stderr
    done = lean(program, "predict", "fox/000.png", "--json")
    assert json.loads(done.stdout)[0]["confidence"] == pytest.approx(expected["confidence"]), done
    with serving(command=[*lean_python, program]) as server:
        assert server.ask("/predict", fox)[1] == expected
        assert server.fetch("/static/look.css")[0] == 200
    assert lean(program, "add", "wall.png", "--label", "wall").returncode == 0
    Path("wall.png").rename("handed/photo.jpg")
    done = lean("-c", re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], cwd="handed")
    assert (done.stdout.split()[0], done.stderr) == ("wall", "")
    done = lean(program, "evaluate", "photos", "--report")
    assert Path("handed/report.html").exists(), done.stderr
    fecam("forget fox --run-dir handed")
    assert ("fox" in readme, "fox" in Path("handed/README.md").read_text()) == (True, False)


def test_a_bundle_asks_for_the_versions_that_the_package_does():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    optional = {*extras["heic"], *extras["onnx"], *extras["serve"]}
    assert set(REQUIREMENTS) <= {*project["dependencies"], *optional}


def test_a_damaged_graph_is_not_handed_over(fecam, run, graphs):
    expected = fecam("predict photos/cat/000.png --json").json
    for graph in graphs.glob("*.onnx"):
        graph.write_bytes(graph.read_bytes()[:1000])
    fecam("bundle handed")
    assert fecam("predict photos/cat/000.png --json --run-dir handed").json == expected


def test_skip_broken_passes_over_any_path_that_gives_no_image(fecam, run):
    Path("empty").mkdir()
    done = fecam("predict empty photos/cat/000.png nowhere.png --skip-broken --json")
    assert [answer["label"] for answer in done.json] == ["cat"]
    assert "skipped 2 broken images" in done.err
