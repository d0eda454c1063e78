"""The methods that train the network on every task, on small protocols from CIFAR-100."""

import math
import time
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from benchmarks import pycil
from benchmarks.inputs import Inputs
from benchmarks.measuring import apart, check, fecam, note
from fecam_cli import Run, machine
from fecam_cli.row_syntax import write_row
from fecam_cli.settings import LEARNERS
from fecam_cli.training.learners import learner_named

BESIDE_PYCIL = ("lwf", "icarl", "wa", "der", "pass")
TASKS, EPOCHS, MEMORY = [5, 5, 5], 12, 300


class Outcome(NamedTuple):
    accuracies: list[float]
    seconds: float  # of training, after the first task


def _schedule(method: str) -> tuple[int, list[int]]:
    """A method's published epochs and milestones, shortened as the first task's are."""
    kind = learner_named(method)
    epochs = math.ceil(kind.epochs * EPOCHS / 200)
    return epochs, [round(share * epochs) for share in kind.milestones]


def _in_pycil(code: Path, images: Path, method: str, epochs: int, milestones: list[int]) -> Outcome:
    pycil.prepare(code, images)
    later = {"epochs": epochs, "milestones": milestones, "step_size": milestones[0]}
    model, data = pycil.learner(code, method, TASKS, memory_size=MEMORY, init_epoch=EPOCHS, **later)
    loop = "_train_function" if method == "pass" else "_update_representation"
    train, seconds, accuracies = getattr(model, loop), [], []

    def timed(*arguments: Any) -> None:
        began = time.perf_counter()
        train(*arguments)
        seconds.append(time.perf_counter() - began)

    def on_a_cosine(train_loader: Any, test_loader: Any, optimizer: Any, _: Any) -> None:
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
        type(model)._init_train(model, train_loader, test_loader, optimizer, cosine)

    setattr(model, loop, timed)
    model._init_train = on_a_cosine  # the schedule of `train-base`
    for _ in TASKS:
        model.incremental_train(data)
        by_head, by_means = model.eval_task()
        accuracies.append(float((by_means if method == "icarl" else by_head)["top1"]))
        model.after_task()
    return Outcome(accuracies, sum(seconds[1 - len(TASKS) :]))


def _in_fecam(folder: Path, images: Path, row: str, head: str) -> Outcome:
    machine.keep_freed_memory()  # as the command does
    spans: list[float] = []

    def on_progress(progress: Any) -> None:
        if progress.job == "Training" and progress.ended:
            spans[-1] += time.perf_counter()
        elif progress.job == "Training" and not progress.done:
            spans.append(-time.perf_counter())

    (result,) = Run(folder, on_progress=on_progress).compare(
        row,
        dataset=images,
        backbone=f"resnet{pycil.DEPTH}",
        pixel_norm="cifar",
        augment="jitter",
        head=head,
        tasks=len(TASKS),
        epochs=EPOCHS,
        memory=MEMORY,
        amp=False,
    )
    return Outcome([step.accuracy for step in result.steps], sum(spans[1 - len(TASKS) :]))


def beside_pycil(inputs: Inputs) -> None:
    """15 classes of 200 images in three tasks, on a ResNet-8."""
    images = inputs.subset("cifar100", 7, train=("train", slice(200)), test=("test", slice(None)))
    code, runs = pycil.checkout(inputs.work), inputs.scratch("pycil")
    for method in BESIDE_PYCIL:
        epochs, milestones = _schedule(method)
        row = write_row(method, {"milestones": tuple(each / epochs for each in milestones)})
        theirs = apart(_in_pycil, code, images, method, epochs, milestones)
        ours = apart(_in_fecam, runs / "linear", images, row, "linear")
        outcomes = {"PyCIL": theirs, "fecam": ours}
        if method in ("lwf", "wa"):  # which depend most on the length of the head's weights
            outcomes["from a cosine head"] = apart(
                _in_fecam, runs / "cosine", images, row, "cosine"
            )
        for name, (accuracies, seconds) in outcomes.items():
            curve = " ".join(f"{each:.1f}" for each in accuracies)
            note(f"{method}, {name}: {curve}, average {fmean(accuracies):.1f}, {seconds:.0f} s")
        gaps = [a - b for a, b in zip(ours.accuracies, theirs.accuracies, strict=True)]
        check(f"{method}, points between the averages", abs(fmean(gaps)), most=5)
        check(f"{method}, points between the last accuracies", abs(gaps[-1]), most=5)
        check(f"{method}, images a second against PyCIL", theirs.seconds / ours.seconds, least=1.5)


def all_twenty(inputs: Inputs) -> None:
    """20 classes of 200 images, as 10 + 2 × 5, on a ResNet-8."""
    images = inputs.subset("cifar100", 5, train=("train", slice(200)), test=("test", slice(None)))
    prompts = "l2p=l2p(backbone=vit_small_patch14_dinov2,img_size=56,length=1,epochs=1)"
    rows = ",".join(prompts if name == "l2p" else name for name in ("fecam", "ncm", *LEARNERS))
    line = (
        f"compare --methods '{rows}' --dataset {images} --backbone resnet8 --augment jitter "
        "--init-cls 10 --increment 5 --epochs 8 --batch-size 32 --lr 0.05 --memory 200 "
        "--format markdown"
    )
    print(fecam(line, inputs.scratch("rivals")).out)


def with_a_small_first_task(inputs: Inputs) -> None:
    """25 classes of 500 images in five equal tasks, on a ResNet-8."""
    images = inputs.subset("cifar100", 4, train=("train", slice(None)), test=("test", slice(None)))
    line = (
        f"compare --methods fecam,fecam-drift --dataset {images} --backbone resnet8 "
        "--augment jitter --tasks 5 --epochs 12 --json"
    )
    frozen, drifting = fecam(line, inputs.scratch("drift")).json
    for result in (frozen, drifting):
        curve = " ".join(f"{step['accuracy']:.1f}" for step in result["steps"])
        note(f"{result['label']}: {curve}")
    check("points gained at the end", drifting["last_accuracy"] - frozen["last_accuracy"], least=5)
