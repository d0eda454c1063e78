"""Where each setting comes from."""

from dataclasses import replace

import pytest

from fecam_cli.classifier.formula import resolve as resolve_formula
from fecam_cli.records import Network, Preprocessing, Source, Task
from fecam_cli.run.config import FeatureSource, Recorded, resolve
from fecam_cli.settings import Settings
from fecam_cli.store.checkpoint import CheckpointHeader
from fecam_cli.store.features import FeaturesHeader
from fecam_cli.store.stats import StatsHeader

PIXELS = Preprocessing(size=32, resize=32, draft=True)
FROZEN = Network(name="resnet50.a1", weights="frozen", preprocessing=PIXELS)
TRAINED = replace(FROZEN, name="trained", weights="first", trained_on=Task(classes=["a"]))


def source(network):
    return Source(dataset="d", sizes={"train": 1}, network=network, width=8, non_negative=True)


def checkpoint(weights="first", base=None, **settings):
    settings = {"dataset": "/birds", "backbone": "resnet18", "epochs": 9, "seed": 4} | settings
    header = CheckpointHeader(
        given=settings,
        settings=settings | {"init_cls": 7},
        dataset="birds",
        samples="",
        trained_on=Task(classes=["a"]),
        preprocessing=PIXELS,
        base=base,
        weights=weights,
    )
    return {"backbone": header, "has_backbone_file": True}


def store(network=FROZEN, **given):
    given = {"dataset": "/birds", "backbone": network and network.name} | given
    header = FeaturesHeader(identity="x", given=given, settings=given, source=source(network))
    return {"extraction": header, "store": header, "has_store_files": True}


def fitted(from_file=(), features="x", **given):
    formula, space = resolve_formula(Settings(method="fecam-pooled"), True)
    header = StatsHeader(
        given=given,
        settings=given,
        formula=formula,
        space=space,
        source=source(FROZEN),
        features=features,
        from_file=list(from_file),
    )
    return {"classifier": header}


def config(flags, toml, files):
    return resolve(Settings(**flags), Settings(**toml), Recorded(**files, is_blank=not files))


PRESET = {"preset": "cifar100-t5"}  # it has seed 1993
SEEDED = fitted(seed=3) | store(seed=4)
ADAPTED = checkpoint(base=FROZEN, backbone=FROZEN.name, adapt=True) | store(TRAINED, layers="auto")
RETRAINED = checkpoint("second", dataset="/cars") | store(TRAINED)
START = {"backbone": FROZEN.name}

# fmt: off
PRECEDENCE = [
    # The flags, fecam.toml, and the run's files; a stage's setting, its value and its origin.
    # Each source beats all that come after it.
    ({"seed": 1}, {"seed": 2} | PRESET, SEEDED, "tasks.seed", 1, "flag"),
    (PRESET, {"seed": 2}, SEEDED, "tasks.seed", 2, "toml"),
    ({}, PRESET, SEEDED, "tasks.seed", 1993, "preset"),
    ({}, {}, SEEDED, "tasks.seed", 3, "recorded"),
    ({}, {}, store(seed=4), "tasks.seed", 4, "inherited"),
    ({}, {}, store(), "tasks.seed", None, None),
    # Off and 0 are values like any other.
    ({"shots": 0}, {"shots": 5}, {}, "tasks.shots", 0, "flag"),
    ({"amp": False}, {"amp": True}, {}, "extraction.amp", False, "flag"),
    # Each stage keeps what its own output records, and follows its input in the rest.
    ({}, {}, checkpoint(), "training.epochs", 9, "recorded"),
    ({}, {}, store(), "training.dataset", "/birds", "recorded"),
    ({}, {}, store(img_size=64), "extraction.img_size", 64, "recorded"),
    ({}, {}, checkpoint(), "extraction.init_cls", 7, "inherited"),
    ({}, {}, RETRAINED, "extraction.dataset", "/cars", "inherited"),
    ({}, {}, fitted(gamma1=5), "classifier.gamma1", 5, "recorded"),
    ({}, {}, fitted(features=None), "classifier.method", "fecam-pooled", "recorded"),
    # A setting of the classifier that came from fecam.toml goes with its line.
    ({}, {}, fitted(["gamma1"], gamma1=5), "classifier.gamma1", None, None),
    # Another data set or network outdates the choices that were made for the old one.
    ({"dataset": "/cars"}, {}, store(test_fraction=0.5), "extraction.test_fraction", None, None),
    ({"dataset": "/cars"}, {}, store(data_dir="/d"), "extraction.data_dir", "/d", "recorded"),
    ({"dataset": "/cars"}, {}, store(img_size=64), "extraction.img_size", 64, "recorded"),
    ({"backbone": "vit"}, {}, store(img_size=64), "extraction.img_size", None, None),
    ({"backbone": "vit"}, {}, checkpoint(), "training.epochs", None, None),
    # A run extracts with its own backbone, unless another is named.
    ({}, {}, checkpoint(), "extraction.backbone", "trained", "recorded"),
    ({"backbone": "resnet18"}, {}, checkpoint(), "extraction.backbone", "trained", "recorded"),
    (START, {}, checkpoint(), "extraction.backbone", FROZEN.name, "flag"),
    ({}, START | {"epochs": 1}, {}, "extraction.backbone", "trained", "recorded"),
    (START, {"epochs": 1}, {}, "extraction.backbone", FROZEN.name, "flag"),
    (START, {}, ADAPTED, "extraction.backbone", "trained", "recorded"),
    ({"adapt": False}, {}, ADAPTED, "extraction.backbone", FROZEN.name, "recorded"),
    ({"adapt": False}, {}, ADAPTED, "extraction.layers", "auto", "recorded"),
    ({"adapt": False}, {"adapt": True, "lr": 0.1}, {}, "training.lr", None, None),
    # The digits are the default only in a blank run.
    ({}, {}, {}, "extraction.dataset", "digits", "default"),
    ({}, {}, fitted(), "extraction.dataset", None, None),
]
# fmt: on


@pytest.mark.parametrize(("flags", "toml", "files", "setting", "value", "origin"), PRECEDENCE)
def test_a_setting_comes_from_the_first_source_that_has_it(
    flags, toml, files, setting, value, origin
):
    stage, name = setting.split(".")
    resolved = getattr(config(flags, toml, files), stage)
    assert (getattr(resolved.values, name), resolved.origins.get(name)) == (value, origin)


@pytest.mark.parametrize(
    ("flags", "files", "source", "trains"),
    [
        ({}, {}, "IMAGES", True),
        ({"dataset": "/birds"}, {}, "IMAGES", False),
        ({"dataset": "/birds", "epochs": 1}, {}, "IMAGES", True),
        ({"epochs": 0}, checkpoint(), "IMAGES", False),
        ({}, checkpoint(), "IMAGES", True),
        ({}, store(None), "IMPORT", False),
        ({"dataset": "/birds"}, store(None), "IMAGES", False),
        ({"epochs": 1}, store() | {"shares_store": True}, "OTHER_RUN", False),
        ({}, fitted(features=None), "NONE", False),
    ],
)
def test_the_settings_decide_which_stages_a_run_has(flags, files, source, trains):
    resolved = config(flags, {}, files)
    assert (resolved.feature_source, resolved.trains) == (FeatureSource[source], trains)
