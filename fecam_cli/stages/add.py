"""`add`: teach the classifier from photos, with no test split and no earlier image."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fecam_cli.data.folders import class_name, find_images, labelled_images
from fecam_cli.errors import FecamError, UsageError, some
from fecam_cli.methods.moments import MERGES, measure
from fecam_cli.records import Network, Source
from fecam_cli.settings import Settings
from fecam_cli.stages import networks
from fecam_cli.stages.measuring import Measured
from fecam_cli.stages.photos import embed_files
from fecam_cli.stages.planning import choose_formula, warn_of_small_classes
from fecam_cli.stages.request import Request, differences
from fecam_cli.stages.statistics import fitting_backend, write_statistics
from fecam_cli.store.features import Features
from fecam_cli.store.files import sole_writer
from fecam_cli.store.stats import NO_IMAGES, Fingerprints, StatsFile, StatsHeader

if TYPE_CHECKING:
    from fecam_cli.backbones.inference import Extractor

log = logging.getLogger(__name__)

DEFAULT_METHOD = "fecam-pooled"

Additions = Mapping[str, tuple[Features, Fingerprints]]


@dataclass(frozen=True)
class Added:
    label: str
    added: int
    repeated: int  # images that the class had already
    total: int


def _gather(paths: Sequence[Path], label: str | None) -> dict[str, list[Path]]:
    if label is not None:
        if not label.strip():
            raise UsageError("--label is empty: give the class a name")
        files = find_images(paths)
        named = set(paths)
        if inner := sorted(
            {file.parent for file in files if named.isdisjoint((file, file.parent))}
        ):
            log.warning("'%s' also takes the images in the folders %s", label, some(inner))
        return {class_name(label): files}
    classes: dict[str, list[Path]] = {}
    for path in dict.fromkeys(paths):
        if path.is_file():
            raise UsageError(
                f"{path} is a file: name its class with `fecam add --label NAME {path}`"
            )
        found = labelled_images(path)
        if shared := classes.keys() & found.keys():
            raise UsageError(
                f"more than one of these folders has {some(sorted(shared))}: "
                "if they are the same classes, add the folders one after the other"
            )
        classes |= found
    return classes


def extend(
    request: Request, header: StatsHeader, old: StatsFile | None, additions: Additions
) -> StatsHeader:
    """Write the statistics with these features merged in."""
    merged, images = {}, {}
    for name, (features, prints) in additions.items():
        merged[name], images[name] = measure([(name, features)], header.space)[0], prints
        if old and (task := header.latest_task.get(name)) is not None:
            merged[name] = MERGES[header.formula.merge](old.moments(task, name), merged[name])
            images[name] = np.concatenate([old.fingerprints.get((task, name), NO_IMAGES), prints])
    header = header.with_added(merged)
    fresh = [Measured(header.latest_task[n], n, merged[n], images[n]) for n in additions]
    backend = fitting_backend(request.settings, 0, len(additions), header.source.width)
    write_statistics(request.run.stats, header, backend, fresh, old)
    return header


def _check_same_network(request: Request, header: StatsHeader) -> None:
    network, asked = networks.require(header.source.network), request.settings.only("network")
    choice = networks.choose(request.run, asked)
    same = choice.weights == network.weights if choice.file else choice.name == network.name
    backbone = choice.name or str(choice.file) if asked.backbone and not same else None
    asked = replace(asked, backbone=backbone, checkpoint=None)
    if found := differences(header.settings, asked.given()):
        raise FecamError(
            f"{request.run.stats} was made with another network ({'; '.join(found)}), and features "
            "of two networks cannot be mixed: leave those flags out, or choose another --run-dir"
        )


def _continued(request: Request, old: StatsHeader) -> StatsHeader:
    """The old header, with any change of method that the stored moments allow."""
    _check_same_network(request, old)
    chosen = choose_formula(request, old, old.source.non_negative, old.formula.method)
    if not chosen.formula.can_use(old.space):
        raise FecamError(
            f"the stored moments do not serve these settings ({'; '.join(chosen.changes)}): "
            "leave them out, or add all images anew in another --run-dir"
        )
    request.allow_changes(request.run.stats, chosen.changes)
    return old.with_formula(chosen.given, chosen.formula)


class _Intake:
    """Sorts the images of some classes into new ones and those seen before."""

    def __init__(self, classes: Mapping[str, list[Path]], old: StatsFile | None) -> None:
        self.classes = classes
        self.known: dict[str, set[int]] = defaultdict(set)
        self.sizes, self.repeated = Counter[str](), Counter[str]()
        for (_, name), prints in old.fingerprints.items() if old else ():
            self.known[name].update(prints.tolist())
            self.sizes[name] += len(prints)

    def embed(self, extractor: "Extractor", network: Network, settings: Settings) -> Additions:
        files = [file for each in self.classes.values() for file in each]
        owners = [name for name, each in self.classes.items() for _ in each]

        def is_new(row: int, fingerprint: int) -> bool:
            name = owners[row]
            seen = fingerprint in self.known[name]
            (self.repeated if seen else self.sizes)[name] += 1
            self.known[name].add(fingerprint)
            return not seen

        found = embed_files(files, extractor, network.preprocessing, settings, is_new)
        rows = defaultdict(list)
        for index, row in enumerate(found.rows):
            rows[owners[row]].append(index)
        return {name: (found.features[own], found.fingerprints[own]) for name, own in rows.items()}

    def warn_of_lookalikes(self, name: str, prints: Fingerprints) -> None:
        """Both are usually slips, but only the user can tell."""
        hashes, others = set(prints.tolist()), [other for other in self.known if other != name]
        if sharing := [other for other in others if not hashes.isdisjoint(self.known[other])]:
            log.warning("'%s' has images that are also in %s", name, some(sharing))
        if alike := [o for o in others if o.casefold().strip() == name.casefold().strip()]:
            log.warning("'%s' is kept apart from %s, which looks alike", name, some(alike))


def _begun(request: Request, intake: _Intake) -> tuple[StatsHeader, Additions]:
    """The header of a classifier with no class yet, and its first images."""
    settings = request.settings
    choice = networks.choose(request.run, settings)
    networks.check_present(choice, request.run)
    # In float32, a photo's features are the same on any machine, and in an export.
    exact = settings.over(Settings(amp=False))
    extractor, network = networks.start(networks.load(choice, settings), exact)
    additions = intake.embed(extractor, network, settings)
    non_negative = all(features.min() >= 0 for features, _ in additions.values())
    chosen = choose_formula(request, None, non_negative, DEFAULT_METHOD)
    resolved = Settings(backbone=choice.name or network.name, img_size=network.preprocessing.size)
    header = StatsHeader(
        given={},
        settings=resolved.over(settings.only("network")).given(),
        formula=chosen.formula,
        space=chosen.space,
        source=Source(
            dataset="photos", network=network, width=extractor.width, non_negative=non_negative
        ),
        tasks=[],
    )
    return header.with_formula(chosen.given, chosen.formula), additions


def add(request: Request, paths: Sequence[Path], label: str | None = None) -> list[Added]:
    classes = _gather(paths, label)
    request, path = networks.preferring_trained(request), request.run.stats
    with sole_writer(path.parent), StatsFile(path) if path.exists() else nullcontext() as old:
        intake = _Intake(classes, old)
        if old:
            header, network = _continued(request, old.about), old.about.source.network
            extractor = networks.restart(network, request)
            additions = intake.embed(extractor, networks.require(network), request.settings)
        else:
            header, additions = _begun(request, intake)
        if old and not additions and header.formula == old.about.formula:
            log.info("%s is current: it has all of these images", path)
        else:
            log.info("Wrote %s: %s", path, extend(request, header, old, additions).describe())

    for name, (_, prints) in additions.items():
        intake.warn_of_lookalikes(name, prints)
    if unread := [name for name in classes if not intake.sizes[name]]:
        log.warning("not added, as none of their images can be read: %s", some(unread))
    warn_of_small_classes(header.formula, intake.sizes, header.source.width)
    added = Counter({name: len(prints) for name, (_, prints) in additions.items()})
    return [Added(n, added[n], intake.repeated[n], intake.sizes[n]) for n in classes]
