"""`sort` of the clothing test photos, with seven classes taught from 20 photos each. No flags."""

from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.inputs import Inputs
from benchmarks.measuring import check, note
from fecam_cli import Run

CHOICES, UNTAUGHT, PHOTOS, PURE = 5, 3, 20, 0.8


def _one_choice(inputs: Inputs, seed: int) -> tuple[float, float, float]:
    """In percent: what is right in the class folders, known photos there, and classes found."""
    images = inputs.images("clothing")
    names = sorted(each.name for each in (images / "train").iterdir())
    untaught = sorted(np.random.default_rng(seed).permutation(names)[:UNTAUGHT].tolist())
    photos = {n: sorted((images / "train" / n).iterdir())[:PHOTOS] for n in names}
    run = Run(inputs.new_run("sort-run"))
    run.embed([file for own in photos.values() for file in own])  # for the other choices too
    run.assign({name: own for name, own in photos.items() if name not in untaught})
    done = run.sort(images / "test", inputs.scratch("sorted"), link=True)

    contents: dict[str, Counter[str]] = {}
    for each in done.photos:
        contents.setdefault(each.folder, Counter())[Path(each.path).parent.name] += 1
    right = sum(contents[name][name] for name in done.classes)
    known = sum(Path(each.path).parent.name not in untaught for each in done.photos)
    groups = [(*contents[folder].most_common(1)[0], size) for folder, size in done.new.items()]
    found = {name for name, count, size in groups if name in untaught and count >= PURE * size}
    figures = right / sum(done.classes.values()), right / known, len(found) / UNTAUGHT
    listed = ", ".join(f"{name} {count}/{size}" for name, count, size in groups)
    note(f"without {', '.join(untaught)}: {figures[0]:.1%} right, {figures[1]:.1%} filed")
    note(f"  {done.unsure} unsure; new groups: {listed}")
    return 100 * figures[0], 100 * figures[1], 100 * figures[2]


def five_choices(inputs: Inputs) -> None:
    right, filed, found = np.mean([_one_choice(inputs, seed) for seed in range(CHOICES)], axis=0)
    check("percent right in the class folders", right, least=88)
    check("percent of the known classes' photos that are rightly there", filed, least=70)
    check("percent of the other classes that come as a pure group", found, least=50)
