"""`add`: teach the classifier from photos, with no test split and no earlier image."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fecam_cli import machine
from fecam_cli.classifier.backend import fitting_backend
from fecam_cli.classifier.incremental import Fingerprints, IncrementalClassifier
from fecam_cli.commands.train_base import train_base
from fecam_cli.data.catalog import find_images, labelled_images
from fecam_cli.data.readers import find_reader
from fecam_cli.data.samples import Sample, Samples
from fecam_cli.errors import FecamError, UsageError, counted, some
from fecam_cli.evaluation.cross_validation import Review, cross_validate
from fecam_cli.features.embedding import Encodes, embed_samples
from fecam_cli.features.encoders import exact_encoder, new_encoder
from fecam_cli.features.loading import network_differences, require_network, stem_setting
from fecam_cli.records import Network, Source
from fecam_cli.run.class_names import class_to_teach, warn_of_lookalikes
from fecam_cli.run.contents import Contents
from fecam_cli.run.plan import Plan, plan_to_write
from fecam_cli.run.protocol import choose_formula, warn_of_class_sizes
from fecam_cli.run.request import Request
from fecam_cli.settings import Settings, differences, names_in
from fecam_cli.store.features import Features
from fecam_cli.store.files import DamagedFileError
from fecam_cli.store.stats import StatsHeader, write_stats

log = logging.getLogger(__name__)

DEFAULT_METHOD = "fecam-pooled"
TRAINING = names_in("training", "seed")

Lessons = Mapping[str, tuple[Features, Fingerprints]]


@dataclass(frozen=True)
class Suspect:
    path: str
    looks_like: str


@dataclass(frozen=True)
class Added:
    label: str
    added: int
    repeated: int  # images that the class had already
    total: int
    tested: int = 0  # of the added images, each while it was held out
    accuracy: float | None = None  # on those, in percent
    confused_with: dict[str, int] = field(default_factory=dict)  # their wrong answers, most first
    suspects: list[Suspect] = field(
        default_factory=list
    )  # those that look mislabelled, worst first

    def reviewed(self, review: Review | None, paths: list[str]) -> "Added":
        if review is None:
            return self
        answers, suspects = review.answers, sorted(review.suspects, reverse=True)
        return replace(
            self,
            tested=answers.total(),
            accuracy=100 * answers[self.label] / answers.total(),
            confused_with={name: n for name, n in answers.most_common() if name != self.label},
            suspects=[Suspect(paths[row], answer) for _, row, answer in suspects],
        )


def gather(paths: Sequence[Path], label: str | None, request: Request) -> Samples:
    """The images at these paths: as one class with a `label`, else by their folders or lists."""
    request.check_columns(paths)
    settings, samples = request.settings, list[Sample]()
    if label is not None:
        with Contents(request) as held:
            label = class_to_teach(label, held.stats.class_names if held.stats else [])
        samples = [each._replace(label=label) for each in find_images(paths, settings)]
        files, named = (each.image for each in samples if isinstance(each.image, Path)), set(paths)
        if inner := sorted({f.parent for f in files if named.isdisjoint((f, f.parent))}):
            log.warning("'%s' also takes the images in the folders %s", label, some(inner))
        return Samples.of(samples)
    for path in dict.fromkeys(paths):
        if path.is_file() and not find_reader(path):
            raise UsageError(
                f"{path} is a file: name its class with `fecam add --label NAME {path}`"
            )
        found = labelled_images(path, "train", settings)
        if shared := {each.label for each in samples} & {each.label for each in found}:
            raise UsageError(
                f"more than one of these folders has {some(sorted(shared))}: "
                "if they are the same classes, add the folders one after the other"
            )
        samples += found
    return Samples.of(samples)


def _other_network(plan: Plan, old: StatsHeader) -> list[str]:
    """How the network that the flags and fecam.toml name differs from the classifier's."""
    asked, choice = plan.request.settings, plan.extract.choice
    network = require_network(old.source.network)
    same = not choice.has_other_weights(network) if choice.file else choice.name == network.name
    backbone = choice.name or str(choice.file) if asked.backbone and not same else None
    return network_differences(old.settings, network, asked, backbone)


def _continued(plan: Plan, old: StatsHeader) -> Encodes:
    """The classifier's own encoder, unless the settings ask for what its moments do not allow."""
    request = plan.request
    if found := _other_network(plan, old):
        raise FecamError(
            f"{request.run.stats} was made with another network ({'; '.join(found)}), and features "
            "of two networks cannot be mixed: leave those settings out, or choose another --run-dir"
        )
    chosen = choose_formula(request, old, old.source.non_negative)
    changes = "; ".join(chosen.changes)
    if not chosen.formula.can_use(old.space):
        raise FecamError(
            f"the stored moments do not serve these settings ({changes}): "
            "leave them out, or add all images anew in another --run-dir"
        )
    if changes and not request.force:
        raise FecamError(
            f"{request.run.stats} was made with other settings ({changes}): "
            "add --force to change them, or choose another --run-dir"
        )
    return exact_encoder(old.source.network, request.places, request.settings)


def _first_encoder(plan: Plan) -> Encodes:
    choose_formula(plan.request, None, True, DEFAULT_METHOD)  # refuses flags before the download
    plan.extract.check_weights()

    from fecam_cli.features.backbones import load_backbone

    # In float32, a photo's features are the same on any machine, and in an export.
    settings = plan.extract.settings.over(Settings(amp=False))
    return new_encoder(load_backbone(plan.extract.choice, settings), settings)


def _header(plan: Plan, encoder: Encodes, features: Features) -> StatsHeader:
    """The old header with any change of method, or that of a classifier with no class yet."""
    old, network = plan.held.stats, encoder.network
    non_negative = old.source.non_negative if old else bool(features.min() >= 0)
    chosen = choose_formula(plan.request, old, non_negative, None if old else DEFAULT_METHOD)
    chosen.announce(old, non_negative)
    if old:
        assert old.source.network is not None
        network = replace(network, precision=old.source.network.precision)
        return chosen.applied_to(replace(old, source=replace(old.source, network=network)))
    resolved = Settings(
        backbone=plan.extract.choice.name or network.name, img_size=network.preprocessing.size
    ).over(stem_setting(network))
    header = StatsHeader(
        settings=resolved.over(plan.extract.settings.only("network", "int8")).given(),
        formula=chosen.formula,
        space=chosen.space,
        source=Source(
            dataset="photos", network=network, width=encoder.feature_dim, non_negative=non_negative
        ),
        unrecorded=False,
    )
    return chosen.applied_to(header)


def teach(
    held: Contents,
    header: StatsHeader,
    lessons: Lessons,
    device: str | None,
    new_backbone: bool = False,
) -> None:
    """Write the classifier after it has learned these features, as a step for `undo`.

    A `new_backbone`, adapted on these images, is taken back with them.
    """
    old = held.stats_file.classifier if held.stats_file else header.empty_classifier()
    classifier, header = (
        old.with_formula(header.formula).add_features(lessons),
        header.with_added(lessons),
    )
    images = counted(sum(len(features) for features, _ in lessons.values()), "image")
    step = f"the adding of {images} to {some(lessons)}" if lessons else None
    step = step or ("the lowering of the rank" if classifier.space != old.space else None)
    backend = fitting_backend(device, 0, len(lessons), header.source.width)
    new = [held.run.backbone] * new_backbone
    base = held.stats_file if 2 * len(classifier.models) > len(classifier.names) else None
    with held.changing(step, marks=header.added.values(), new=new) as change:
        header = write_stats(change.stage(held.run.stats), header, classifier, backend, base)
    log.info("Wrote %s: %s", held.run.stats, header.describe())


def _review(before: IncrementalClassifier, lessons: Lessons) -> dict[str, Review]:
    try:
        return cross_validate(before, {name: features for name, (features, _) in lessons.items()})
    except DamagedFileError:
        raise
    except FecamError as error:  # such as settings under which a part of a class cannot be fitted
        log.info("Cannot estimate the accuracy, as with some images held out, %s", error)
        return {}


def _whereabouts(samples: Samples, row: int) -> str:
    """The path of an image, or the name that it has in memory."""
    (image,) = samples.images_of(rows := slice(row, row + 1))
    return samples.ids_of(rows)[0] if isinstance(image, np.ndarray) else str(image)


def _check_later_add(request: Request, network: Network) -> None:
    """Let a later `add` repeat the first one's training flags, and refuse any others."""
    if network.adapted is None:
        anew = "leave it out, or add all images anew in another --run-dir"
        request.refuse(["adapt"], f"the run's classes would no longer fit the network: {anew}")
        request.refuse(TRAINING, "nothing is trained: leave that out")
    elif found := differences(network.training, request.flags.given(*TRAINING)):
        raise FecamError(
            f"the run's backbone is adapted already ({'; '.join(found)}): "
            "leave those settings out, or choose another --run-dir"
        )
    elif request.flags.adapt and not network.adapted:
        log.warning(
            "the network stays frozen, as only a run's first `add` adapts: "
            "to adapt on more images, add them all in another --run-dir"
        )


def _adapt(request: Request, samples: Samples) -> None:
    """Adapt the backbone on these images, if that is asked of a run with no class yet."""
    with Contents(request) as held:
        if damage := held.damage.get(request.run.stats):
            raise damage
        if held.stats:
            return _check_later_add(request, require_network(held.stats.source.network))
        if not request.settings.adapt:
            return request.refuse(TRAINING, "nothing is trained: leave that out, or add --adapt")
        if held.has_store:
            raise UsageError(
                "the run has the features of a data set: adapt on that with `fecam run --adapt`, "
                "or choose another --run-dir"
            )
    choose_formula(request, None, True, DEFAULT_METHOD)  # refuses flags before the training
    train_base(request, samples)
    request.run.has_stepped = False  # the images are a step of their own
    return None


def add(request: Request, samples: Samples) -> list[Added]:
    """What each class got. Under torchrun, all processes adapt, and the first does the rest."""
    _adapt(request, samples)
    if machine.rank() > 0:
        return []
    known: dict[str, set[int]] = defaultdict(set)  # the fingerprints of each class's images
    sizes, repeated = Counter[str](), Counter[str]()

    def is_new(row: int, fingerprint: int) -> bool:
        name = samples.class_names[samples.labels[row]]
        seen = fingerprint in known[name]
        (repeated if seen else sizes)[name] += 1
        known[name].add(fingerprint)
        return not seen

    with plan_to_write(request) as plan:
        held, old = plan.held, plan.held.stats
        earlier = old.class_names if old else []
        if plan.fit.damage:
            raise plan.fit.damage
        encoder = _continued(plan, old) if old else _first_encoder(plan)
        for (_, name), each in held.require_stats().classifier.summaries.items() if old else ():
            known[name].update(each.fingerprints.tolist())
            sizes[name] += len(each.fingerprints)
        new, features = embed_samples(samples, encoder, request.settings, is_new)
        fingerprints = np.asarray(new.fingerprints)
        lessons = {name: (features[r], fingerprints[r]) for name, r in new.by_class.items()}
        header = _header(plan, encoder, features)
        before = held.stats_file.classifier if held.stats_file else header.empty_classifier()
        reviews = _review(before.with_formula(header.formula), lessons)
        if old and not lessons and header.formula == old.formula:
            log.info("%s is current: it has all of these images", request.run.stats)
        else:
            adapted = bool(request.settings.adapt and not old)
            teach(held, header, lessons, request.settings.device, adapted)

    warn_of_lookalikes(known, lessons)
    if header.formula.rank and (grown := [name for name in lessons if name in earlier]):
        log.info(
            "With --rank, more images of %s are merged approximately: the mean is exact, and the "
            "directions are chosen among those that were kept and the new ones",
            some(grown),
        )
    if unread := [name for name in samples.class_names if not sizes[name]]:
        log.warning("not added, as none of their images can be read: %s", some(unread))
    warn_of_class_sizes(header.formula, sizes, header.source.width)
    rows = {name: new.by_class.get(name, np.empty(0, int)) for name in samples.class_names}
    return [
        Added(name, len(own), repeated[name], sizes[name]).reviewed(
            reviews.get(name), [_whereabouts(new, row) for row in own]
        )
        for name, own in rows.items()
    ]
