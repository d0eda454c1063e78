"""`extract` and `train-base` against plain float32 loops, on real CIFAR-100 images."""

import os
import re
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import peers
from benchmarks.inputs import RESNET, VIT, Inputs, first_of_each
from benchmarks.measuring import apart, best_of, check, fecam, gemm_rate, note, seconds_to_stop
from fecam_cli import FeCAM
from fecam_cli.classifier.transforms import unit
from fecam_cli.data.catalog import open_dataset
from fecam_cli.features.hardware import choose_hardware
from fecam_cli.run.photo_defaults import LAYERS, PHOTO_SIZE, SMALL_NETWORK
from fecam_cli.settings import Settings
from fecam_cli.store.features import FeatureStore

IMAGES_PER_CLASS = {RESNET: 20, VIT: 5}
SCORED_PER_CLASS = 20  # test images of the ViT in int8
VIT_FLOPS, DINO_FLOPS = 2 * 17.56e9, 2 * 6.12e9  # for one image of 224 pixels
TRAINING_IMAGES = 50  # of each of 50 classes: twenty steps


def _has_16_bits() -> bool:
    """The higher targets are for such hardware. On any other, the target is never to be slower."""
    hardware = choose_hardware(Settings())
    note(f"networks run on {hardware}")
    return hardware.precision != "float32"


def _write_folders(inputs: Inputs, source: str, counts: list[int]) -> Path:
    """Each class's first images from one split. The last of them makes up `test/`."""
    split = getattr(
        open_dataset(Settings(dataset="cifar100", data_dir=str(inputs.data_dir))), source
    )
    root = inputs.scratch("images")
    for index, row in enumerate(rows := first_of_each(split.labels, counts)):
        last = index + 1 == len(rows) or split.labels[rows[index + 1]] != split.labels[row]
        folder = root / ("test" if last else "train") / f"{split.labels[row]:02}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(split.images[row])).save(folder / f"{row:05}.png")
    return root


def _extract(inputs: Inputs, root: Path, flags: str) -> tuple[float, np.ndarray, np.ndarray]:
    """Images per second from the loaded network to the finished store, and what it holds."""
    run = inputs.scratch("extract")
    timed = fecam(f"extract --dataset {root} {flags}", run)
    with FeatureStore(run / "features") as store:
        features = np.concatenate([store.train.features(), store.test.features()])
        labels = np.concatenate([store.train.samples.labels, store.test.samples.labels])
    return len(labels) / (timed.when("Wrote") - timed.when("Extracting")), features, labels


def _bfloat16_rate() -> float:
    import torch

    matrix = torch.randn(4096, 4096).bfloat16()
    return 2 * 4096**3 / best_of(4, lambda: matrix @ matrix)


def extraction(inputs: Inputs) -> None:
    halved = _has_16_bits()
    for backbone, count in IMAGES_PER_CLASS.items():
        root = _write_folders(inputs, "test", [count] * 100)
        classifier = FeCAM().fit(*inputs.arrays(backbone)[:2])
        plain, theirs = apart(peers.timm_loop, backbone, [root / "train", root / "test"])
        tuned, ours, labels = _extract(inputs, root, f"--backbone {backbone}")
        scores = [100 * classifier.score(features, labels) for features in (theirs, ours)]
        note(f"{backbone}: plain {plain:.1f}, tuned {tuned:.1f} images/s")
        note(f"accuracy on {len(labels)} test images: {scores[0]:.2f} and {scores[1]:.2f}")
        least = 3.5 if halved and backbone == RESNET else 1
        check(f"times a plain loop, {backbone}", tuned / plain, least=least)
        if halved and backbone == VIT:  # it is nearly all matrix products, which bound its gain
            note(
                f"a matrix product in bfloat16: {(rate := apart(_bfloat16_rate)) / 1e9:.0f} GFLOP/s"
            )
            check("the ViT's share of that rate", tuned * VIT_FLOPS / rate, least=0.9)
        check(f"points from it, {backbone}", round(abs(scores[0] - scores[1]), 6), most=0.2)
        if halved:
            fewer = _write_folders(inputs, "test", [count] * 20)
            single = _extract(inputs, fewer, f"--backbone {backbone} --no-amp")[0]
            check(f"times a plain loop with --no-amp, {backbone}", single / plain, least=1)


def on_the_default_network(inputs: Inputs) -> None:
    """`extract` as a run of photos has it, on clothing. The peers compute only the last layer."""
    root = inputs.subset("clothing", train=("train", slice(24)), test=("train", slice(24, 25)))
    flags = f"--backbone {SMALL_NETWORK} --img-size {PHOTO_SIZE} --layers {LAYERS}"
    job, rounds = (SMALL_NETWORK, PHOTO_SIZE, root / "train"), []
    for _ in range(7):  # a machine's speed drifts, so each ratio is taken within a round
        ours = _extract(inputs, root, f"{flags} --device cpu --no-amp")[:2]
        rivals = [apart(peer, *job) for peer in (peers.openvino_on_photos, peers.timm_on_photos)]
        rounds.append([rate for rate, _ in (ours, *rivals)] + [gemm_rate(np.float32) / DINO_FLOPS])
        note(
            "tuned {:.1f}, OpenVINO {:.1f}, plain {:.1f}, limit {:.1f} images/s".format(*rounds[-1])
        )
    tuned, openvino, plain, limit = np.transpose(rounds)
    note(f"the matrix product's rate allows {np.median(limit / plain):.2f} times the plain loop")
    check("times a plain loop", np.median(tuned / plain), least=1.5)
    check("times OpenVINO", np.median(tuned / openvino), least=1)
    for name, (_, theirs) in zip(("OpenVINO", "the plain loop"), rivals, strict=True):
        cosines = np.vecdot(ours[1][: len(theirs), -theirs.shape[1] :], unit(theirs))
        check(f"mean cosine with the features of {name}", float(cosines.mean()), least=0.99)


def eight_bits(inputs: Inputs) -> None:
    os.environ["FECAM_GRAPH_DIR"] = str(inputs.scratch("graphs"))
    fastest = "--amp" if _has_16_bits() else "--no-amp"  # imitated bfloat16 is no rival
    for backbone, rival, least in ((VIT, "--no-amp", 2.2), (RESNET, fastest, 1)):
        flags = f"--backbone {backbone} --device cpu"
        few = _write_folders(inputs, "test", [2] * 2)
        first = fecam(f"extract --dataset {few} {flags} --int8", inputs.scratch("int8")).seconds
        root = _write_folders(inputs, "test", [IMAGES_PER_CLASS[backbone]] * 100)
        rival_seconds, seconds = (
            fecam(f"extract --dataset {root} {flags} {each}", inputs.scratch(each[2:])).seconds
            for each in (rival, "--int8")
        )
        note(f"{backbone}: {rival} {rival_seconds:.1f} s, --int8 {seconds:.1f} s")
        note(f"making its graph: {first:.0f} s")
        check(f"times as fast as {rival}, {backbone}", rival_seconds / seconds, least=least)

    # All of CIFAR-100 would take the ViT an hour, so its classifier is fitted on 16-bit features.
    line = f"run --dataset cifar100 --data-dir {inputs.data_dir} {flags} --int8 --json"
    whole = fecam(line, inputs.scratch("int8")).json["last_accuracy"]
    x, y, queries, truth = inputs.arrays(RESNET)
    scores = {RESNET: (100 * FeCAM().fit(x, y).score(queries, truth), whole)}
    x, y, queries, truth = inputs.arrays(VIT)
    rows, classifier = first_of_each(truth, [SCORED_PER_CLASS] * 100), FeCAM().fit(x, y)
    root = _write_folders(inputs, "test", [SCORED_PER_CLASS] * 100)
    rough = _extract(inputs, root, f"--backbone {VIT} --int8")[1:]
    scores[VIT] = 100 * classifier.score(queries[rows], truth[rows]), 100 * classifier.score(*rough)
    for backbone, (usual, in_int8) in scores.items():
        note(f"{backbone}: accuracy {usual:.2f}, and {in_int8:.2f} in int8")
        check(f"points lost, {backbone}", round(usual - in_int8, 6), most=0.5)


def against_a_plain_training(
    inputs: Inputs, root: Path, flags: str = "", batch: int = 128
) -> tuple[float, float]:
    """How many times as fast `train-base` is on these folders, and the gap in the first loss."""
    plain, their_loss = apart(peers.torchvision_loop, root / "train", batch)
    classes, images = (len(list(root.glob(each))) for each in ("train/*", "train/*/*"))
    line = f"train-base --dataset {root} --init-cls {classes} --epochs 2 -b {batch} {flags}"
    timed = fecam(line, inputs.scratch("train"))
    # The second epoch is warm, as the plain loop's steps are. It includes its checkpoint.
    tuned = images / (timed.when("Epoch 2/2: loss") - timed.when("Epoch 1/2: loss"))
    loss = float(re.findall(r"loss (\S+),", "".join(line for _, line in timed.notes))[0])
    note(
        f"plain {plain:.0f}, tuned {tuned:.0f} images/s; first loss {their_loss:.3f} and {loss:.3f}"
    )
    return tuned / plain, abs(loss - their_loss)


def training(inputs: Inputs) -> None:
    root = _write_folders(inputs, "train", [TRAINING_IMAGES + 1] * 50)
    ratio, difference = against_a_plain_training(inputs, root)
    check("times a plain loop", ratio, least=2 if _has_16_bits() else 1)
    check("difference in the first epoch's loss", difference, most=0.05)


def stopping(inputs: Inputs) -> None:
    data = f"--dataset cifar100 --data-dir {inputs.data_dir}"
    # Each waits for a line of progress, so that the signal lands within a step or a batch.
    for line, after in (("train-base", "Epoch 1/"), (f"extract --backbone {VIT}", "Extracting:")):
        seconds = seconds_to_stop(f"{line} {data}", inputs.scratch("stop"), after)
        check(f"seconds from SIGTERM to the exit of {line.split()[0]}", seconds, most=10)
