"""Records runs as a release leaves them, with their distances, for later ones to go on with.

Run it with that release first on the path. It downloads Google's ViT:

    PYTHONPATH=RELEASE python tests/formats/record_runs.py tests/formats/runs-X.tar.xz

For each run, expected.json has the `flags` that it was made with, and the `distances` after each
of its steps. For unfinished work, it has the distances that the finished work gives.
"""

import io
import json
import os
import shlex
import shutil
import signal
import sys
import tarfile
import tempfile
import zipfile
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

from fecam_cli import __version__, interrupts
from fecam_cli.cli.main import execute

HERE = Path(__file__).resolve().parent
# Runs note the times of their images, and every file system keeps a whole second exactly.
FILE_TIME = 1_700_000_000

PRETRAINED = ("v2-adapted.zip", "fecam-run/start.safetensors")
TRAINED = ("v1.zip", "fecam-run/backbone.safetensors")
# The weights that each run takes from another archive, which spares this one a copy.
BORROWED = {
    "photos": PRETRAINED,
    "adapted": PRETRAINED,
    "frozen": PRETRAINED,
    "extracting": PRETRAINED,
    "dataset": TRAINED,
}


def place_weights(run):
    """Put a run's borrowed weights inside it, where they are found after a move."""
    archive, member = BORROWED[run]
    path = Path(run, Path(member).name)
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(HERE / archive) as source:
        path.write_bytes(source.read(member))
    return path


@contextmanager
def without_the_papers_weights():
    """The hub refuses timm's weights, so that `vit_b16_in21k` cannot have the paper's."""
    import timm

    class RefusedError(OSError):
        __module__ = "httpx"
        response = type("Response", (), {"status_code": 403})

    create = timm.create_model

    def refuse(name, pretrained=False, **options):
        if pretrained:
            raise RefusedError("HTTP 403")
        return create(name, **options)

    with patch.object(timm, "create_model", refuse):
        yield


def adapters_that_help():
    """Validation finds a gain, which random weights on a few images do not give reliably."""
    return patch("fecam_cli.training.probing.Probe.accuracy", side_effect=[50.0, 90.0])


def after_each_training_step(callback):
    """Call `callback` after each step of any optimizer, until the with-block ends."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    return register_optimizer_step_post_hook(lambda *_: callback())


def by_query_and_class(predictions):
    """The distances in what `predict --json` prints."""
    return {
        f"{Path(row['path']).stem} {each['label']}": each["distance"]
        for row in predictions
        for each in row["top"]
    }


def _fecam(line, run):
    with redirect_stdout(io.StringIO()) as out:
        assert execute(shlex.split(f"{line} --run-dir {run}")) == 0, line
    return out.getvalue()


def _distances(run):
    return by_query_and_class(
        json.loads(_fecam("predict queries --top 9 --json --device cpu", run))
    )


def _steps(run, flags, *lines):
    """Run each line, and return the run's entry in expected.json."""
    distances = []
    for line in lines:
        _fecam(line, run)
        distances.append(_distances(run))
    return {"flags": flags, "distances": distances}


def _write_images(paths, seed):
    rng = np.random.default_rng(seed)
    colour = rng.integers(40, 215, 3)
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((colour + rng.integers(-40, 40, (8, 8, 3))).astype(np.uint8)).save(path)
        os.utime(path, (FILE_TIME, FILE_TIME))


def _write_classes(folder, names, count):
    """A class has the same images in every folder."""
    for name in names.split():
        _write_images([Path(folder, name, f"{k}.png") for k in range(count)], list(name.encode()))


def _small_network(run):
    return f"--backbone test_resnet --checkpoint {place_weights(run)} --img-size 32 --no-amp"


def _photos():
    flags = _small_network("photos")
    lines = [f"add images {flags}", "add --label fox spare/fox"]
    if __version__ != "0.1.0":
        _write_classes("elsewhere", "bee eel", 6)
        _fecam(f"add elsewhere {flags}", "colleague")
        lines += ["remove --label ant images/ant/0.png", "rename cat lion", "combine colleague"]
    return {"photos": _steps("photos", flags, *lines)}


def _dataset_and_bundle():
    place_weights("dataset")
    _write_classes("dataset/images", "ant bee cat dog", 5)
    _fecam("extract --dataset dataset/images --no-amp", "dataset")
    _fecam("fit --class-order natural", "dataset")
    lines = ["forget dog", "add --label fox spare/fox", "rename cat lion"]
    dataset = _steps("dataset", "--no-amp", *lines)
    _fecam("bundle bundle --strictness 2", "dataset")
    return {"dataset": dataset, "bundle": {"flags": "", "distances": [_distances("bundle")]}}


def _adapted():
    flags = f"{_small_network('adapted')} --adapt"
    with adapters_that_help():
        entry = _steps("adapted", flags, f"add many {flags} --epochs 2", "rename cat lion")
    return {"adapted": entry}


def _left_frozen():
    flags = f"{_small_network('frozen')} --adapt"
    return {"frozen": _steps("frozen", flags, f"add images {flags}")}


def _unfinished_extraction():
    _write_classes("extracting/images", "ant bee cat", 5)
    flags = f"--dataset extracting/images {_small_network('extracting')}"
    _fecam(f"extract {flags} --shard 0/2", "extracting")
    _fecam(f"extract {flags}", "whole")
    return {"extracting": _steps("whole", flags, "fit")}


def _unfinished_training():
    """A run's weights and their optimizer's state are small only for a network as tiny as this."""
    import torch
    import transformers as hf

    torch.manual_seed(0)
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16] * 4, depths=[1] * 4)
    hf.AutoModel.from_config(config).save_pretrained("model")
    hf.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("model")
    shutil.copytree("many", "training/images")
    flags = "--backbone hf:model --adapt --epochs 2 --no-amp --device cpu"
    line, steps = f"add training/images {flags}", []
    with adapters_that_help(), after_each_training_step(lambda: steps.append(1)):
        entry = _steps("unbroken", flags, line)

    def stop_after_the_fourth():
        steps.pop()
        if len(steps) == total - 4:
            interrupts._received = signal.SIGTERM

    total = len(steps)
    with (
        adapters_that_help(),
        after_each_training_step(stop_after_the_fourth),
        patch.object(interrupts, "_received", None),
        suppress(interrupts.Interrupted),
    ):
        _fecam(line, "training")
    return {"training": entry | {"steps left": len(steps)}}


def _on_googles_vit():
    """The default method would store a matrix of 768 by 768."""
    flags = "--backbone vit_b16_in21k --no-amp"
    method = "--method fecam-diagonal" if __version__ == "0.1.0" else "--method fecam"
    _write_classes("vit-dataset/images", "ant bee", 3)
    with without_the_papers_weights():
        lines = {
            "vit-photos": f"add vit-dataset/images {flags} {method}",
            "vit-dataset": f"run --dataset vit-dataset/images {flags} {method}",
        }
        return {run: _steps(run, flags, line) for run, line in lines.items()}


def _anonymous(member):
    if Path(member.name).name.startswith(".lock"):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=FILE_TIME, deep=False)


def record(archive):
    _write_classes("images", "ant bee cat", 4)
    _write_classes("many", "ant bee cat", 40)
    _write_classes("spare", "fox gnu", 2)
    _write_images([Path("queries/first.png")], seed=1)
    _write_images([Path("queries/second.png")], seed=2)
    makers = [_photos, _unfinished_extraction, _on_googles_vit]
    inputs = ["expected.json", "images", "spare", "queries"]
    if __version__ != "0.1.0":
        makers += [_dataset_and_bundle, _adapted, _left_frozen, _unfinished_training]
        inputs.append("model")
    expected = {run: entry for make in makers for run, entry in make().items()}
    Path("expected.json").write_text(json.dumps(expected, indent=1))
    for run in expected.keys() & BORROWED:
        place_weights(run).unlink()
    # Unlike a zip, this stores what the steps of a history share only once.
    with tarfile.open(archive, "w:xz") as packed:
        for name in [*inputs, *expected]:
            packed.add(name, filter=_anonymous)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["FECAM_GRAPH_DIR"] = "off"
        record(target)
