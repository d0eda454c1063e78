"""`add`: teach the classifier from photos, with no test split and no earlier image."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fecam_cli.data.folders import class_name, find_images, labelled_images
from fecam_cli.errors import FecamError, UsageError, counted, some
from fecam_cli.limits import check_class_count
from fecam_cli.methods.moments import measure, merge_exactly
from fecam_cli.records import Network, Source, Task, digest
from fecam_cli.settings import Settings
from fecam_cli.stages import networks
from fecam_cli.stages.photos import embed_files
from fecam_cli.stages.request import Request, differences
from fecam_cli.stages.statistics import (
    Chosen,
    Measured,
    choose_formula,
    fitting_backend,
    warn_of_small_classes,
    write_statistics,
)
from fecam_cli.store.features import Features
from fecam_cli.store.files import sole_writer
from fecam_cli.store.stats import Fingerprints, StatsFile, StatsHeader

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
        return {class_name(label): find_images(paths)}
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
    """New classes make one new task. More images of a known class join its latest moments."""
    before = old.history().appearances if old else {}
    new = [name for name in additions if name not in before]
    check_class_count(len(before) + len(new), "the classifier")
    tasks = [*header.tasks, Task(classes=new)] if new else header.tasks
    fresh, added = [], dict(header.added)
    for name, (features, prints) in additions.items():
        task, moments = len(tasks) - 1, measure([(name, features)], header.space)[0]
        if old and name in before:
            task = before[name][-1]
            moments = merge_exactly(old.moments(task, name), moments)
            prints = np.concatenate([old.fingerprints(task, name), prints])
        fresh.append(Measured(task, name, moments, prints))
        added[name] = digest(moments.count, moments.mean.tolist())
    header = replace(header, tasks=tasks, added=added, edited=header.edited or bool(additions))
    backend = fitting_backend(request.settings, 0, len(additions), header.source.width)
    write_statistics(request.run.stats, header, backend, fresh, old)
    return header


def _check_same_network(request: Request, header: StatsHeader) -> None:
    network, asked = networks.require(header.source.network), request.settings.only("network")
    values = asked.given()
    values.pop("checkpoint", None)
    if asked.backbone:
        choice = networks.choose(request.run, asked)
        values["backbone"] = choice.name
        same_file = choice.weights == network.weights
        if same_file or (not choice.file and choice.name == network.name):
            del values["backbone"]
    if found := differences(header.settings, values):
        raise FecamError(
            f"{request.run.stats} was made with another network ({'; '.join(found)}), and features "
            "of two networks cannot be mixed: leave those flags out, or choose another --run-dir"
        )


def _first_header(
    settings: Settings, network: Network, chosen: Chosen, source: Source
) -> StatsHeader:
    resolved = replace(settings.only("network"), img_size=network.preprocessing.size)
    return StatsHeader(
        given={},
        settings=resolved.given(),
        formula=chosen.formula,
        space=chosen.space,
        source=source,
        tasks=[],
    )


def add(request: Request, paths: Sequence[Path], label: str | None = None) -> list[Added]:
    classes = _gather(paths, label)
    request, run = networks.preferring_trained(request), request.run
    settings = request.settings
    with sole_writer(run.root), ExitStack() as files:
        old = files.enter_context(StatsFile(run.stats)) if run.stats.exists() else None
        counts: dict[str, int] = defaultdict(int)
        known: dict[str, set[int]] = defaultdict(set)
        if old:
            _check_same_network(request, old.about)
            chosen = choose_formula(
                request, old.about, old.about.source.non_negative, old.about.formula.method
            )
            if not chosen.formula.can_use(old.about.space):
                raise FecamError(
                    f"the stored moments do not serve these settings ({'; '.join(chosen.changes)}): "
                    "leave them out, or add all images anew in another --run-dir"
                )
            request.allow_changes(run.stats, chosen.changes)
            for name, tasks in old.history().appearances.items():
                for task in tasks:
                    prints = old.fingerprints(task, name).tolist()
                    known[name].update(prints)
                    counts[name] += len(prints) or old.moments(task, name).count
            network = networks.require(old.about.source.network)
            extractor = networks.restart(network, request)
        else:
            choice = networks.choose(run, settings)
            networks.check_present(choice, run)
            # In float32, a photo's features are the same on any machine, and in an export.
            exact = settings.over(Settings(amp=False))
            extractor, network = networks.start(networks.load(choice, settings), exact)
            settings = replace(settings, backbone=choice.name or network.name)

        owners = [name for name, each in classes.items() for _ in each]
        repeated: dict[str, int] = defaultdict(int)

        def is_new(row: int, fingerprint: int) -> bool:
            seen = fingerprint in known[owners[row]]
            repeated[owners[row]] += seen
            known[owners[row]].add(fingerprint)
            return not seen

        images = [file for each in classes.values() for file in each]
        found = embed_files(images, extractor, network.preprocessing, settings, is_new)
        labels = np.array(owners)[found.rows]
        additions = {
            name: (found.features[labels == name], found.fingerprints[labels == name])
            for name in classes
            if name in labels
        }
        _warn_of_lookalikes(additions, known)

        if old:
            header = old.about
        else:
            non_negative = bool(found.features.min() >= 0)
            chosen = choose_formula(request, None, non_negative, DEFAULT_METHOD)
            source = Source(
                dataset="photos", network=network, width=extractor.width, non_negative=non_negative
            )
            header = _first_header(settings, network, chosen, source)
        if additions or chosen.changes:
            header = extend(
                request, header.with_formula(chosen.given, chosen.formula), old, additions
            )
            size = counted(len(header.class_names), "class")
            log.info("Wrote %s: %s, by %s", run.stats, size, header.formula.method)
        else:
            log.info("%s is current: it has all of these images", run.stats)

    sizes = {name: len(features) for name, (features, _) in additions.items()}
    totals = {name: counts[name] + sizes.get(name, 0) for name in header.class_names}
    warn_of_small_classes(header.formula, totals, header.source.width)
    return [Added(n, sizes.get(n, 0), repeated[n], totals.get(n, 0)) for n in classes]


def _warn_of_lookalikes(additions: Additions, known: Mapping[str, set[int]]) -> None:
    """Both are usually slips, but only the user can tell."""
    for name, (_, prints) in additions.items():
        hashes = set(prints.tolist())
        others = [other for other in known if other != name]
        if sharing := [other for other in others if not hashes.isdisjoint(known[other])]:
            log.warning("'%s' has images that are also in %s", name, some(sharing))
        if alike := [o for o in others if o.casefold().strip() == name.casefold().strip()]:
            log.warning(
                "'%s' is kept apart from %s, which is spelled almost alike", name, some(alike)
            )
