"""Records what a release stores and prints, for later ones to be tested against.

Run it with that release installed: python tests/formats/record.py tests/formats/release-X.zip
"""

import io
import json
import os
import pickle
import shlex
import shutil
import sys
import tempfile
import zipfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
import typer
from PIL import Image

from fecam_cli import FeCAM
from fecam_cli.cli.commands import app
from fecam_cli.cli.main import execute

HERE = Path(__file__).resolve().parent
RUNS = ("added", "edited")
# These run in this order in the run called "edited".
PRINTING = (
    "status",
    "evaluate",
    "evaluate queries",
    "predict queries",
    "compare --methods ncm,lda",
    "compare --methods ncm --preset cifar100-t5 --init-cls 2 --increment 1 --class-order natural",
    "ablate",
    "add --label gnu spare/gnu",
)


def place_backbones():
    """Give each run the backbone in v1.zip, which spares the archives a copy."""
    with zipfile.ZipFile(HERE / "v1.zip") as archive:
        for run in RUNS:
            Path(run).mkdir(exist_ok=True)
            weights = archive.read("fecam-run/backbone.safetensors")
            Path(run, "backbone.safetensors").write_bytes(weights)


def printed(line):
    with redirect_stdout(io.StringIO()) as out:
        assert execute(shlex.split(line)) == 0, line
    return out.getvalue()


def flags():
    """Each command's spellings of flags, and whether they take a value."""
    return {
        f"{name} {spelling}": not option.is_flag
        for name, command in typer.main.get_command(app).commands.items()
        for option in command.params
        for spelling in (*option.opts, *option.secondary_opts)
        if spelling.startswith("-")
    }


def keys(value, path=""):
    """The path of every key in a JSON value."""
    if isinstance(value, list):
        return {key for each in value for key in keys(each, path)}
    items = value.items() if isinstance(value, dict) else ()
    return {
        key for name, each in items for key in {f"{path}/{name}", *keys(each, f"{path}/{name}")}
    }


def outputs():
    """The JSON keys and the CSV columns of each command that prints."""
    found = {}
    for line in (f"{line} --run-dir edited" for line in PRINTING):
        columns = printed(f"{line} --csv").splitlines()[0].split(",")
        found[line] = {"keys": sorted(keys(json.loads(printed(f"{line} --json")))), "csv": columns}
    return found


def predictions(run):
    rows = json.loads(printed(f"predict queries --top 9 --json --device cpu --run-dir {run}"))
    return {f"{row['path']} {c['label']}": c["distance"] for row in rows for c in row["top"]}


def _write_photos():
    rng = np.random.default_rng(0)
    places = dict.fromkeys(("ant", "bee", "cat", "dog"), "edited/photos") | {"fox": "spare"}
    for name, folder in (places | {"gnu": "spare"}).items():
        colour = rng.integers(40, 215, 3)
        for path in [
            *(Path(folder, name, f"{k}.png") for k in range(5)),
            Path("queries", name, "q.png"),
        ]:
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((colour + rng.integers(-40, 40, (8, 8, 3))).astype(np.uint8)).save(path)


def _pickle_estimators():
    rng = np.random.default_rng(0)
    y = np.repeat(["a", "b", "c"], [20, 2, 20])
    x = pd.DataFrame(rng.random((len(y), 12)), columns=list("qwertyuiopas"))
    models = [FeCAM(method).fit(x, y) for method in ("fecam", "fecam-pooled", "fecam-common")]
    Path("estimators.pickle").write_bytes(pickle.dumps([*models, FeCAM(gamma1=2)]))
    return {"x": x.to_dict("list"), "scores": [m.decision_function(x).tolist() for m in models]}


def record(archive):
    _write_photos()
    place_backbones()
    printed("add edited/photos --run-dir added")
    printed("add --label fox spare/fox --run-dir added")
    for line in (
        "extract --dataset edited/photos --no-amp",
        "fit",
        "add --label fox spare/fox",
        "add --label cat spare/gnu/0.png",
        "forget dog",
    ):
        printed(f"{line} --run-dir edited")
    expected = {run: predictions(run) for run in RUNS} | {"estimators": _pickle_estimators()}
    shutil.copytree("edited", ".kept")
    expected |= {"flags": flags(), "outputs": outputs()}
    shutil.rmtree("edited")
    Path(".kept").rename("edited")
    Path("expected.json").write_text(json.dumps(expected))
    for path in [*Path().glob("*/backbone.safetensors"), *Path().rglob(".lock")]:
        path.unlink()
    shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        record(target)
