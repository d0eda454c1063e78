"""Data sets that are trees of folders: classes, perhaps inside domains, perhaps inside splits."""

import logging
from collections.abc import Iterable
from pathlib import Path

from fecam_cli.data.folders import (
    LayoutError,
    check_no_loose_images,
    class_folders,
    class_name,
    split_folders,
)
from fecam_cli.data.samples import Sample
from fecam_cli.errors import some
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)

LAYOUT = """\
train/<class>/<image>, with test/<class>/<image> or val/<class>/<image>
or only <class>/<image>
With --scenario domain, <domain>/<class> stands for <class>; in test/ it need not"""


def matches(path: Path) -> bool:
    return path.is_dir()


def read(path: Path, settings: Settings) -> list[Sample]:
    splits = split_folders(path)
    folder = splits.get("train", path)
    train = samples_below(folder, path, "train")
    check_no_loose_images(folder)
    if not train:
        raise LayoutError(f"found no images in {folder}")
    if settings.scenario == "domain":
        train = with_domains(train)
    candidates = [splits[role] for role in ("test", "val") if role in splits]
    return train + _test_samples(candidates, path, train)


def samples_below(folder: Path, root: Path, split: str) -> list[Sample]:
    """The images in the class folders of `folder`, with ids that start at `root`."""
    return [
        sample
        for label, images in class_folders(folder).items()
        for sample in samples_of(label, images, root, split)
    ]


def samples_of(label: str, images: Iterable[Path], root: Path, split: str) -> list[Sample]:
    depth = len(root.parts)  # `relative_to` would take most of the time on ImageNet
    return [Sample(class_name("/".join(path.parts[depth:])), path, label, split) for path in images]


def with_domains(samples: Iterable[Sample]) -> list[Sample]:
    """Take the first folder of each label as the domain."""
    parted = []
    for sample in samples:
        domain, _, label = sample.label.partition("/")
        if not label:
            raise LayoutError(f"{sample.image} does not lie in both a domain and a class folder")
        parted.append(sample._replace(label=label, domain=domain))
    return parted


def _test_samples(candidates: list[Path], root: Path, train: list[Sample]) -> list[Sample]:
    """The samples of the first folder that has labels: test/ often comes without them."""
    classes = {sample.label for sample in train}
    unknown: set[str] = set()
    for folder in candidates:
        samples = samples_below(folder, root, "test")
        labels = {sample.label for sample in samples}
        inner = {label.partition("/")[2] for label in labels}
        if train[0].domain and len(inner & classes) > len(labels & classes):
            samples, labels = with_domains(samples), inner
        if labels & classes:
            check_no_loose_images(folder)
            if len(candidates) > 1:
                log.info("testing on %s", folder)
            return samples
        unknown |= labels
    if unknown:
        raise LayoutError(
            f"the test classes in {root} ({some(sorted(unknown))}) are not among the training "
            f"classes ({some(sorted(classes))}): give a class the same folder name in both splits"
        )
    if candidates:
        log.warning("%s has no class folders, so it is no test split", candidates[0])
    return []
