"""Data sets that are trees of folders: classes, perhaps inside domains, perhaps inside splits."""

import logging
from collections.abc import Iterable
from pathlib import Path

from fecam_cli.data.dataset import Dataset
from fecam_cli.data.folders import (
    LayoutError,
    check_no_loose_images,
    class_folders,
    class_name,
    split_folders,
)
from fecam_cli.data.holdout import Holdout
from fecam_cli.data.samples import Sample, assemble
from fecam_cli.errors import some

log = logging.getLogger(__name__)

BY_CLASS = """\
train/<class>/<image>, with test/<class>/<image> or val/<class>/<image>
or only <class>/<image>"""
BY_DOMAIN = """\
train/<domain>/<class>/<image>, with test/<domain>/<class>/<image> or test/<class>/<image>
or only <domain>/<class>/<image>"""


def read_tree(name: str, root: Path, holdout: Holdout, by_domain: bool = False) -> Dataset:
    splits = split_folders(root)
    folder = splits.get("train", root)
    train = samples_below(folder, root)
    check_no_loose_images(folder)
    if not train:
        raise LayoutError(f"found no images in {folder}")
    if by_domain:
        train = with_domains(train)
    candidates = [splits[role] for role in ("test", "val") if role in splits]
    return assemble(name, train, _test_samples(candidates, root, train) or holdout)


def samples_below(folder: Path, root: Path) -> list[Sample]:
    """The images in the class folders of `folder`, with ids that start at `root`."""
    return [
        sample
        for label, images in class_folders(folder).items()
        for sample in samples_of(label, images, root)
    ]


def samples_of(label: str, images: Iterable[Path], root: Path) -> list[Sample]:
    depth = len(root.parts)  # `relative_to` would take most of the time on ImageNet
    return [Sample(class_name("/".join(path.parts[depth:])), path, label) for path in images]


def with_domains(samples: Iterable[Sample]) -> list[Sample]:
    """Take the first folder of each label as the domain."""
    parted = []
    for sample in samples:
        domain, _, label = sample.label.partition("/")
        if not label:
            raise LayoutError(f"{sample.path} does not lie in both a domain and a class folder")
        parted.append(sample._replace(label=label, domain=domain))
    return parted


def _test_samples(candidates: list[Path], root: Path, train: list[Sample]) -> list[Sample]:
    """The samples of the first folder that has labels: test/ often comes without them."""
    classes = {sample.label for sample in train}
    strangers: set[str] = set()
    for folder in candidates:
        samples = samples_below(folder, root)
        labels = {sample.label for sample in samples}
        inner = {label.partition("/")[2] for label in labels}
        if train[0].domain and len(inner & classes) > len(labels & classes):
            samples, labels = with_domains(samples), inner
        if labels & classes:
            check_no_loose_images(folder)
            if len(candidates) > 1:
                log.info("testing on %s", folder)
            return samples
        strangers |= labels
    if strangers:
        raise LayoutError(
            f"the test classes in {root} ({some(sorted(strangers))}) are not among the training "
            f"classes ({some(sorted(classes))}): give a class the same folder name in both splits"
        )
    if candidates:
        log.warning("%s has no class folders: testing on part of the training set", candidates[0])
    return []
