from dataclasses import replace

import pytest

from fecam_cli.classifier.formula import resolve
from fecam_cli.data.builtin import BUILTIN
from fecam_cli.evaluation.provenance import published
from fecam_cli.presets import PRESETS
from fecam_cli.records import PAPER_VIT, Network, Preprocessing, Source, Task
from tests.layouts import MINIATURES

STEPS = {"t5": 6, "t10": 11, "t20": 21, "vit": 10, "ranpac": 10, "pycil": 6, "fewshot": 9}
OTHER_STEPS = {"core50-vit": 8, "cub200-fewshot": 11}
SMALL = "--backbone test_resnet --epochs 1 --no-pretrained --img-size 16 --train-size 16 --no-amp"


@pytest.fixture(scope="session")
def miniature(tmp_path_factory):
    folder, built = tmp_path_factory.mktemp("data"), set()

    def build(name):
        if name not in built:
            built.add(name)
            MINIATURES[name](folder, BUILTIN[name].classes)
        return folder

    return build


def test_there_is_a_preset_for_each_of_the_papers_columns(fecam):
    assert len(PRESETS) == 9 + 3 + 3 + 2  # and RanPAC's and PyCIL's
    assert all(name in fecam("init --list").out for name in PRESETS)
    assert PRESETS["tinyimagenet-t10"].published["fecam"] == 59.4
    assert PRESETS["imagenet-subset-t20"].published["ncm"] == 68.4


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_runs_from_images_to_report(fecam, tmp_path, miniature, tiny, name):
    settings = PRESETS[name].settings
    fecam(f"init --preset {name} --data-dir {miniature(settings.dataset)}")
    result = fecam(f"run --report --json {SMALL if settings.epochs else tiny}").json
    assert len(result["steps"]) == OTHER_STEPS.get(name, STEPS[name.rpartition("-")[2]])
    assert result["steps"][-1]["classes"] == BUILTIN[settings.dataset].classes
    assert result["last_accuracy"] > 300 / BUILTIN[settings.dataset].classes  # three times chance
    assert not result["published"]["comparable"]
    assert (
        str(PRESETS[name].published[PRESETS[name].method])
        in (tmp_path / "fecam-run/report.html").read_text()
    )


@pytest.mark.slow
def test_ranpacs_figure_is_the_context_of_any_method(fecam, miniature, tiny):
    out = fecam(f"run --preset cifar100-ranpac --data-dir {miniature('cifar100')} {tiny}").out
    assert "fecam-pooled: summary" in out
    assert "has: ranpac 92.20" in out


@pytest.mark.slow
def test_the_upper_bound_trains_on_all_classes_and_says_so(fecam, miniature):
    fecam(f"init --preset cifar100-t5 --upper-bound --data-dir {miniature('cifar100')}")
    result = fecam(f"run --json {SMALL}").json
    assert result["bound"]
    assert "100 classes" in result["backbone"]
    assert result["published"]["last_accuracy"] == 79.2


def as_published(name):
    """What a faithful run of a preset records."""
    preset = PRESETS[name]
    settings = preset.settings.given() | preset.implied
    trained = (
        {"trained_on": Task(classes=[]), "training": settings} if preset.settings.epochs else {}
    )
    network = Network(
        name="trained" if trained else PAPER_VIT,
        weights="",
        preprocessing=Preprocessing(size=1, resize=1),
        **trained,
    )
    sizes = dict(zip(("train", "test"), preset.sizes, strict=True))
    source = Source(
        dataset=preset.settings.dataset, sizes=sizes, network=network, width=1, non_negative=True
    )
    return source, settings, resolve(preset.settings, True)[0]


@pytest.mark.parametrize("name", PRESETS)
def test_only_a_faithful_run_stands_beside_the_papers_figure(name):
    source, settings, formula = as_published(name)

    def comparable(source=source, settings=settings, formula=formula):
        return published(name, source, settings, "fecam", formula).comparable

    assert comparable() == (PRESETS[name].caveat is None)
    assert not comparable(source=replace(source, sizes={"train": 600, "test": 200}))
    assert not comparable(source=replace(source, network=None))
    assert not comparable(settings=settings | {"shots": 1})
    assert not comparable(formula=replace(formula, gamma1=7))
    shorter = source.network.training and source.network.training | {"epochs": 20}
    other = replace(source.network, name="google/vit-base-patch16-224-in21k", training=shorter)
    assert not comparable(source=replace(source, network=other))
