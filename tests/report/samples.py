"""Small results for the tests to present."""

from dataclasses import replace

import numpy as np

from fecam_cli.evaluation.metrics import headline
from fecam_cli.report.analyses import Analyses
from fecam_cli.report.results import FewShot, Published, Result, Spread, Step

AWKWARD_NAMES = [
    "<script>document.title = 'ran'</script>",
    '"><img src=x onerror="document.title = 1">',
    "{{ 7 * 7 }} &amp; </td>",
    r"$\frac{a$ and $x^2$ \$",
    "_hidden",
    "猫 قطة बिल्ली 🐈",
    "\x1b[31mred\n\u202ederewop\udcff",
    "W" * 300,
]
PAPER = Published(
    benchmark="CIFAR-100, T = 5",
    average_accuracy=70.9,
    last_accuracy=62.1,
    comparable=True,
    others={"FeTrIL": 67.6},
)
CONTEXT = replace(PAPER, comparable=False, differences=["the backbone is pretrained"])
SHOTS = FewShot(base=80.0, new=20.0, harmonic_mean=32.0, drop=40.0)
SPREAD = Spread(
    seeds=[1, 2, 3],
    orders=3,
    average_accuracy=0.5,
    last_accuracy=0.25,
    forgetting=1.0,
    backward_transfer=1.0,
)


def result(label="fecam", accuracies=(90.0, 70.0, 50.0), increment=2, **fields):
    """A result in which every task scores its step's accuracy."""
    steps = [
        Step(
            task=task,
            classes=4 + increment * task,
            test_samples=100,
            accuracy=accuracy,
            top5=99.0,
            old=accuracy if task else None,
            new=accuracy,
            per_task=[accuracy] * (task + 1),
        )
        for task, accuracy in enumerate(accuracies)
    ]
    return Result(method="fecam", label=label, steps=steps, **headline(steps) | fields)


def analyses(names=("a", "b"), **fields):
    """Made-up analyses, in which the first class is the only base class."""
    labels = np.repeat(np.arange(len(names)), 3)
    points = np.random.default_rng(0).normal(size=(len(labels), 2))
    made = Analyses(
        names=names,
        labels=labels,
        is_base=labels == 0,
        base_spectrum=np.array([2.0, 1.0]),
        new_spectrum=np.array([3.0, 2.0]),
        raw_map=points,
        tukey_map=-points,
    )
    return replace(made, **fields)
