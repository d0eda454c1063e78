"""SIGKILL at random moments. Each stage must leave its old output or its new, and then finish."""

import hashlib
import multiprocessing
import os
import random
import shlex
import shutil
import sys
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from benchmarks.inputs import Inputs
from benchmarks.measuring import check, note
from fecam_cli.cli.main import main
from fecam_cli.store.checkpoint import read_checkpoint
from fecam_cli.store.features import FeatureStore

SETUP = "run --dataset photos --backbone test_resnet --epochs 1 -b 8 --no-amp --device cpu --report"
# Each command changes the run, and can be repeated.
STAGES = {
    "train-base": "train-base --force --epochs 3 --no-amp --device cpu",
    "extract": "extract --force --img-size 48 -b 1 --device cpu",
    "import": "import features.npz --force",
    "fit": "fit --force --method fecam-pooled",
    "evaluate": "evaluate --method ncm --report",
    "add": "add --label new extra --device cpu",
}
PRELOADED = [
    f"fecam_cli.{name}"
    for name in ("cli.commands", "features.extraction", "report.page", "run.adding", "training.job")
]


def _child(line: str, folder: Path) -> None:
    from fecam_cli.features import extraction

    extraction.ROWS_PER_PART = 8  # so that kills also land among the parts of a short job
    os.chdir(folder)
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(log, stream)
    sys.argv = ["fecam", *shlex.split(line)]
    main()


def _run(line: str, folder: Path, kill_after: float | None = None) -> bool:
    """Returns whether it was killed. Processes are forked with the libraries already loaded,
    so that the kills land in the work and not in seconds of importing."""
    context = multiprocessing.get_context("forkserver")
    assert all(map(find_spec, PRELOADED))  # the server would pass over a wrong name
    context.set_forkserver_preload(PRELOADED)
    process = context.Process(target=_child, args=(line, folder))
    process.start()
    process.join(kill_after)
    if process.is_alive():
        process.kill()
        process.join()
    if process.exitcode not in (0, -9):
        raise RuntimeError(f"fecam {line} failed: {(folder / 'log').read_text()}")
    return process.exitcode == -9


def _digest(*files: h5py.File) -> str:
    total = hashlib.sha256()
    for file in files:
        file.visititems(
            lambda _, item: total.update(item[...]) if isinstance(item, h5py.Dataset) else None
        )
    return total.hexdigest()


def _outputs(run: Path) -> dict[str, object]:
    """Every output, read in full and so checked against its checksums."""
    with FeatureStore(run / "features") as store, h5py.File(run / "stats.h5") as stats:
        return {
            "backbone": read_checkpoint(run / "backbone.safetensors")[0].weights,
            "features": _digest(store.train.file, store.test.file),
            "stats": _digest(stats),
            "results": (run / "results.json").read_bytes(),
            "report": (run / "report.html").read_bytes(),
        }


def _prepare(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for name in ("photos/a", "photos/b", "photos/c", "photos/d", "extra"):
        (folder / name).mkdir(parents=True)
        for index in range(30):
            pixels = rng.integers(256, size=(32, 32, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{index}.png")
    x, y = rng.random((20_000, 128), dtype=np.float32), np.arange(20_000) % 10
    np.savez(folder / "features.npz", X_train=x, y_train=y, X_test=x, y_test=y)
    _run(SETUP, folder)


def kill_at_random(folder: Path, kills: int, seed: int) -> Counter[tuple[str, str]]:
    """How often each stage was left "old" or "new". Any other word is a loss."""
    _prepare(folder)
    run, original = folder / "fecam-run", folder / "original"
    shutil.copytree(run, original)
    old, rng = _outputs(run), random.Random(seed)

    def reset() -> None:
        shutil.rmtree(run)
        shutil.copytree(original, run)

    outcomes = Counter[tuple[str, str]]()
    for index, (stage, line) in enumerate(STAGES.items()):
        reset()
        began = time.monotonic()
        _run(line, folder)
        seconds, new = time.monotonic() - began, _outputs(run)
        assert new != old
        for _ in range(index, kills, len(STAGES)):
            reset()
            while not _run(line, folder, kill_after=rng.uniform(0, seconds)):
                reset()  # it had finished
            found = _outputs(run)
            outcome = "old" if found == old else "new"
            if any(value not in (old[name], new[name]) for name, value in found.items()):
                outcome = "mixed"
            _run(line, folder)
            leftovers = [path for path in run.rglob(".*") if path.name != ".lock"]
            if _outputs(run) != new or leftovers or (run / "training.safetensors").exists():
                outcome = "not recovered"
            outcomes[stage, outcome] += 1
    return outcomes


def a_hundred(inputs: Inputs) -> None:
    outcomes = kill_at_random(inputs.scratch("kills"), kills=100, seed=1)
    note(", ".join(f"{stage} {outcome}: {count}" for (stage, outcome), count in outcomes.items()))
    lost = sum(count for (_, outcome), count in outcomes.items() if outcome not in ("old", "new"))
    check("kills that lost anything", lost, most=0)
