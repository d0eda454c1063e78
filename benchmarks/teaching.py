"""The page of `teach`: the work of labelling a heap, and the speed on a large one."""

import re
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.inputs import Inputs
from benchmarks.measuring import check, note
from fecam_cli import Run
from fecam_cli.data.samples import Sample, Samples
from fecam_cli.web.teaching.actions import Actions
from fecam_cli.web.teaching.board import Board, Group, Tile
from fecam_cli.web.teaching.workbench import Workbench

SHOWN = 36  # photos of a group, in a window that is 1,440 pixels wide
WINDOW = {"width": 1440, "height": 900}


def _heap_of(inputs: Inputs, files: list[Path]) -> Path:
    """A folder of these photos in no order. Only the scripted user reads a name's class."""
    heap = inputs.scratch("heap")
    for number, row in enumerate(np.random.default_rng(0).permutation(len(files))):
        file = files[row]
        (heap / f"{number:04}.{file.parent.name}{file.suffix}").hardlink_to(file)
    return heap


def _truth(tile: Tile) -> str:
    return tile.name.split(".")[1]


def _wait_until(holds: Callable[[], object]) -> None:
    while not holds():
        time.sleep(0.005)


def _wrong_ones(group: Group) -> tuple[list[Tile], dict[str, list[str]]]:
    """The shown photos of a group that are wrong in it, and the others by their class."""
    shown, right = group.photos[:SHOWN], dict[str, list[str]]()
    usual = Counter(map(_truth, shown)).most_common(1)[0][0]
    wrong = [t for t in shown if _truth(t) != (usual if group.kind == "new" else t.guess)]
    for tile in shown:
        if tile not in wrong:
            right.setdefault(_truth(tile), []).append(tile.id)
    return wrong, right


def _next_step(board: Board) -> tuple[str, dict[str, list[str]], int]:
    """What the user does next, the photos that it teaches, and the number of actions that it takes.

    The user turns to the group that shows the most photos for each wrong one. Its wrong photos are
    corrected one by one, and once it has none, it is accepted or named.
    """
    group = max(board.groups, key=lambda g: len(g.photos[:SHOWN]) / (1 + len(_wrong_ones(g)[0])))
    wrong, right = _wrong_ones(group)
    if wrong:  # drag it to its class; or select it, and type the name of a new one
        is_known = _truth(wrong[0]) in [each.name for each in board.classes]
        return "correcting", {_truth(wrong[0]): [wrong[0].id]}, 1 if is_known else 2
    if group.kind == "new":
        return "naming", right, 1
    return "accepting", right, 2 if group.kind == "unsure" else 1  # those are first selected


def label_a_heap(run: Path, heap: Path, share: float = 0.95) -> Counter[str]:
    """The actions of a user who makes no mistake, until that `share` of the heap is taught."""
    size, taught, spent = len(list(heap.iterdir())), 0, Counter[str]()
    with Workbench(run, heap) as bench:
        _wait_until(lambda: bench.board.groups and bench.board.groups[-1].kind != "unread")
        while taught < share * size:
            kind, classes, actions = _next_step(bench.board)
            Actions(bench).assign(classes, [], [])
            _wait_until(lambda: not bench.jobs.open)
            assert bench.jobs.outcomes[-1].is_done, bench.jobs.outcomes[-1]
            taught += sum(map(len, classes.values()))
            spent[kind] += actions
    return spent


def a_scripted_user(inputs: Inputs) -> None:
    images = inputs.images("clothing")
    files = [file for split in ("test", "val") for file in sorted(images.glob(f"{split}/*/*"))]
    files += sorted(images.glob("train/*/*"))[::83][: 1000 - len(files)]
    spent = label_a_heap(inputs.new_run("teach-run"), _heap_of(inputs, files))
    note(", ".join(f"{count} for {kind}" for kind, count in spent.items()))
    check(f"actions to label 95% of {len(files):,} photos", spent.total(), most=150)


@contextmanager
def _page(run: Path, heap: Path) -> Iterator[Any]:
    from playwright.sync_api import sync_playwright

    command = [sys.executable, "-m", "fecam_cli", "teach", heap, "--run-dir", run]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = re.findall(r"http://\S+", server.stderr.readline() if server.stderr else "")[
                0
            ]
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                page = browser.new_page(viewport=WINDOW, bypass_csp=True)  # for its own scripts
                page.set_default_timeout(900_000)
                page.goto(address)
                yield page
        finally:
            server.terminate()


_SCROLL = """async () => {
  const main = document.querySelector("main"), times = [];
  for (let frame = 0; frame < 600; frame++) {
    main.scrollTop += 30;
    times.push(await new Promise(requestAnimationFrame));
  }
  return times.slice(1).map((time, frame) => time - times[frame]);
}"""
# From the Enter that teaches a selected photo, until the new proposals are drawn without it.
_CORRECT = """async ([number, name]) => {
  const tile = document.querySelectorAll("[data-kind=class]")[number].querySelector(".tile");
  tile.click();
  document.querySelector("#selection input").value = name;
  const began = performance.now();
  document.querySelector("#selection").requestSubmit();
  while (tile.isConnected) await new Promise(requestAnimationFrame);
  return (performance.now() - began) / 1000;
}"""


def _forward_pass(run: Path, photo: Path) -> float:
    encoder = Run(run).embedder(Samples.of([Sample("", photo, "")])).encoder
    size, times = encoder.network.preprocessing.size, []
    for _ in range(21):
        began = time.perf_counter()
        encoder(np.zeros((1, size, size, 3), np.uint8))
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def a_large_heap(inputs: Inputs) -> None:
    """5,000 test images of CIFAR-100, with its 100 classes taught from ten others each."""
    images, run = inputs.images("cifar100"), inputs.new_run("teach-run")
    files = [file for each in sorted(images.glob("test/*")) for file in sorted(each.iterdir())[:50]]
    heap = _heap_of(inputs, files)
    taught = {each.name: sorted(each.iterdir())[:10] for each in sorted(images.glob("train/*"))}
    Run(run).embed([file for own in taught.values() for file in own])  # for the next time too
    Run(run).assign(taught)
    forward = _forward_pass(run, files[0])

    began = time.perf_counter()
    with _page(run, heap) as page:
        page.wait_for_function("document.querySelector('.tile img')?.naturalWidth")
        first = time.perf_counter() - began
        page.wait_for_selector("[data-kind=class]")
        page.wait_for_selector("[data-kind=unread]", state="detached")
        note(
            f"first photos after {first:.1f} s, all read after {time.perf_counter() - began:.0f} s"
        )
        page.wait_for_selector("#accuracy b")
        page.wait_for_timeout(5000)
        frames = np.array(page.evaluate(_SCROLL))
        tiles = page.locator(".tile").count()
        note(
            f"{tiles:,} tiles; a frame takes {np.median(frames):.1f} ms, at most {frames.max():.0f}"
        )
        check(
            "percent of frames on time, at 1,800 pixels a second",
            100 * np.mean(frames < 25),
            least=95,
        )

        names, rested, hurried = list(taught), [], []
        for number in range(5):
            rested.append(page.evaluate(_CORRECT, [number, names[number + 50]]))
            hurried.append(page.evaluate(_CORRECT, [number + 5, names[number + 55]]))
            page.wait_for_function("document.querySelector('#activity').textContent == 'All saved'")
            page.wait_for_timeout(10_000)
    note(f"a forward pass takes {1000 * forward:.0f} ms")
    for name, times in (("a correction", rested), ("one while the last is being saved", hurried)):
        check(
            f"forward passes' time, from {name} to new proposals",
            np.median(times) / forward,
            most=10,
        )
