"""CIFAR-100 as class folders, as Parquet and as WebDataset shards."""

import re
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.inputs import RESNET, Inputs
from benchmarks.measuring import apart, check, fecam, note
from benchmarks.packing import pack
from fecam_cli.data.catalog import open_dataset
from fecam_cli.data.containers import reading_order
from fecam_cli.features.embedding import decode
from fecam_cli.records import Preprocessing
from fecam_cli.settings import Settings
from fecam_cli.store.features import Features, FeatureStore

FORMS = ("parquet", "shards")


def _write(inputs: Inputs, share: int) -> dict[str, Path]:
    """One image in `share`, in each form. A split is one file, so that files grow with the rows."""
    dataset = open_dataset(Settings(dataset="cifar100", data_dir=str(inputs.data_dir)))
    root = inputs.scratch(f"readers-{share}")
    for split, samples in dataset.splits.items():
        for name, rows in samples.by_class.items():
            (folder := root / "folders" / split / name).mkdir(parents=True)
            for number, image in enumerate(samples.images_of(rows[::share])):
                Image.fromarray(np.asarray(image)).save(folder / f"{number}.png")
    packed = {form: pack(root / "folders", root / form, form, files=1) for form in FORMS}
    return {"folders": root / "folders"} | packed


def _read(path: Path) -> tuple[float, int]:
    """The seconds and the peak bytes that it takes to list and decode all images."""
    began, settings = time.perf_counter(), Settings(dataset=str(path))
    for samples in open_dataset(settings).splits.values():
        images = samples.images_of(reading_order(samples.images_of()))
        for _ in decode(images, Preprocessing(size=32, resize=32), 256, settings):
            pass
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return time.perf_counter() - began, 1024 * int(peak[0])


def _extract(inputs: Inputs, path: Path) -> tuple[list[str], Features]:
    """Each image's label and features, in an order that does not depend on the form."""
    run, labels, features = inputs.scratch("readers-run"), list[str](), []
    timed = fecam(f"extract --dataset {path} --backbone {RESNET} --img-size 32 --no-amp", run)
    note(f"extract, {path.name}: {timed.seconds:.0f} s, {timed.peak_bytes / 1e9:.2f} GB")
    with FeatureStore(run / "features") as store:
        for split in (store.train, store.test):
            order = np.lexsort([split.samples.labels, np.asarray(split.samples.fingerprints)])
            labels += [store.header.class_names[k] for k in split.samples.labels[order]]
            features.append(split.features()[order])
    return labels, np.concatenate(features)


def three_forms(inputs: Inputs) -> None:
    tenth, whole = _write(inputs, 10), _write(inputs, 1)
    rounds = [{form: apart(_read, path) for form, path in whole.items()} for _ in range(3)]
    seconds, growth = {}, {}
    for form in whole:
        seconds[form], peak = min(each[form] for each in rounds)
        growth[form] = (peak - apart(_read, tenth[form])[1]) / 54_000
        note(
            f"reading {form}: {seconds[form]:.1f} s, {growth[form]:.0f} bytes for each further row"
        )
    labels, features = _extract(inputs, whole["folders"])
    for form in FORMS:
        own_labels, own = _extract(inputs, whole[form])
        error = np.abs(own - features).max() / features.max() if own_labels == labels else np.inf
        check(f"{form}: difference of the features", float(error), most=1e-5)
        check(f"{form}: time to read, against folders", seconds[form] / seconds["folders"], most=1)
        # Folders hold nothing but the list of samples.
        check(
            f"{form}: growth of memory, against folders", growth[form] / growth["folders"], most=1
        )
