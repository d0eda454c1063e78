"""The last accuracy on test splits, with and without `--adapt` and `--layers`.

Half of the classes are the base task, and the others come in one further task.
"""

from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.inputs import DINO, RESNET, Inputs
from benchmarks.measuring import check, fecam, note

BACKBONES = {"DINOv2-small": f"{DINO} --img-size 112", "ResNet-18": RESNET}
METHODS = ("fecam", "fecam-pooled", "ranpac")
LEAST_ADAPTED = {("DINOv2-small", "signs"): 90, ("DINOv2-small", "clothing"): 89}
LEAST_GAIN_OF_ADAPTING = {("ResNet-18", "signs"): 10}
LEAST_GAIN_OF_LAYERS = {"signs": 3, "clothing": 0}
MOST_LOSS = 0.5


def _flags(data: Path, backbone: str) -> str:
    classes = len(list((data / "train").iterdir()))
    tasks = f"--init-cls {classes // 2} --increment {classes}"
    return f"--dataset {data} {tasks} --backbone {BACKBONES[backbone]}"


def _adapt(flags: str, run: Path) -> None:
    timed = fecam(f"train-base {flags} --adapt", run)
    verdict = next(line for _, line in timed.notes if "eeping the" in line)
    note(f"{timed.seconds:.0f} s. {verdict.strip()}")


def _scores(flags: str, run: Path, methods: tuple[str, ...]) -> dict[str, Any]:
    """Each method's last step."""
    fecam(f"extract --force {flags}", run)
    results = fecam(f"compare --methods {','.join(methods)} --json", run).json
    return {result["method"]: result["steps"][-1] for result in results}


def four_kinds_of_features(inputs: Inputs) -> None:
    for backbone, name in product(BACKBONES, ("signs", "clothing")):
        flags, pooled = _flags(inputs.images(name), backbone), {}
        frozen, adapted = inputs.scratch("frozen"), inputs.scratch("adapted")
        _adapt(flags, adapted)
        for kind, run, layers in (
            ("frozen", frozen, "last"),
            ("layers", frozen, "auto"),
            ("adapted", adapted, "last"),
            ("both", adapted, "auto"),
        ):
            steps = _scores(f"{flags if run is frozen else ''} --layers {layers}", run, METHODS)
            pooled[kind] = steps["fecam-pooled"]["accuracy"]
            figures = [*(steps[m]["accuracy"] for m in METHODS), steps["fecam-pooled"]["new"]]
            note(f"| {backbone} | {name} | {kind} | " + "".join(f"{x:.1f} | " for x in figures))

        case, gains = (backbone, name), {k: v - pooled["frozen"] for k, v in pooled.items()}
        check("gain of --layers", gains["layers"], least=LEAST_GAIN_OF_LAYERS[name])
        check(
            "gain of --adapt", gains["adapted"], least=LEAST_GAIN_OF_ADAPTING.get(case, -MOST_LOSS)
        )
        if case in LEAST_ADAPTED:
            check("accuracy with --adapt", pooled["adapted"], least=LEAST_ADAPTED[case])


def where_it_could_harm(inputs: Inputs) -> None:
    """Few images, and images like those that the networks were pretrained on."""
    cases = [("signs", 5), ("clothing", 5), ("clothing", 20), ("cifar100", 5), ("cifar100", 20)]
    for (name, count), backbone in product(cases, BACKBONES):
        tested = slice(10 if name == "cifar100" else None)
        data = inputs.subset(name, train=("train", slice(count)), test=("test", tested))
        flags, run = _flags(data, backbone), inputs.scratch("adapted")
        _adapt(flags, run)
        after = _scores("", run, ("fecam-pooled",))["fecam-pooled"]
        before = _scores(flags, inputs.scratch("frozen"), ("fecam-pooled",))["fecam-pooled"]
        figures = (step[key] for key in ("accuracy", "new") for step in (before, after))
        note(f"| {backbone} | {name} | {count} | " + "".join(f"{x:.1f} | " for x in figures))
        check("gain of --adapt", after["accuracy"] - before["accuracy"], least=-MOST_LOSS)
