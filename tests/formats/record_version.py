"""Records a half-fitted run in the current format, as tests/store/test_versions.py reads it.

Run it when the format's version has changed: python -m tests.formats.record_version ARCHIVE.zip
"""

import json
import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save_file

from fecam_cli import FeCAM
from tests.formats.record import HERE, printed
from tests.layouts import write_class_folders
from tests.material import stored

# So low a rate leaves the weights as they are, and those of v1.zip compress well.
SETTINGS = (
    "--dataset photos --init-cls 2 --class-order natural --shots 3 --backbone test_resnet "
    "--checkpoint start.safetensors --img-size 32 --epochs 1 --lr 1e-30 --gamma1 4 --no-amp"
)


def _write_starting_weights():
    with zipfile.ZipFile(HERE / "v1.zip") as archive:
        tensors = load(archive.read("fecam-run/backbone.safetensors"))
    backbone = {
        name.removeprefix("backbone."): tensor
        for name, tensor in tensors.items()
        if name.startswith("backbone.")
    }
    save_file(backbone, "start.safetensors")


def _distances(run):
    printed(f"evaluate --distances distances.npy --run-dir {run}")
    return np.load("distances.npy").tolist()


def _record_photos():
    """Record a run that `add` has taught, with its index, a counter-example and its answers."""
    run = "--run-dir packed/photos-run"
    network = "--checkpoint packed/fecam-run/backbone.safetensors --min-confidence 0.6"
    write_class_folders(Path("few"), ["ant", "bee", "cat"], 6)
    printed(f"add few {network} {run}")
    printed(f"add --none photos/égret/000.png {run}")
    shutil.rmtree("packed/photos-run/undo-history")
    Path("packed/photos-run/.lock").unlink(missing_ok=True)
    Path("packed/answers.json").write_text(printed(f"predict packed/query.png --json {run}"))


def record(archive):
    write_class_folders(Path("photos"), ["ant", "bee", "cat", "égret"], 32)
    _write_starting_weights()
    printed(f"init {SETTINGS}")
    for line in ("train-base", "extract", "fit --task 1"):
        printed(f"{line} --device cpu")
    shutil.copytree("fecam-run", "packed/fecam-run", ignore=shutil.ignore_patterns(".lock*"))

    shutil.copy("photos/cat/000.png", "packed/query.png")
    top = json.loads(printed("predict packed/query.png --json --device cpu"))[0]["top"]
    expected = {"query": [each["distance"] for each in top], "two tasks": _distances("fecam-run")}
    printed("fit")
    expected["all tasks"] = _distances("fecam-run")

    printed("fit --force --method fecam-pooled")
    shutil.copy("fecam-run/stats.h5", "packed/pooled.h5")
    features = stored("fecam-run/features/test.h5", "features")[:2]
    scores = FeCAM.load("packed/pooled.h5").decision_function(features)
    expected |= {"features": features.tolist(), "pooled": (-scores).tolist()}
    _record_photos()
    Path("packed/expected.json").write_text(json.dumps(expected))
    shutil.make_archive(str(archive.with_suffix("")), "zip", "packed")


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["FECAM_GRAPH_DIR"] = "off"
        record(target)
