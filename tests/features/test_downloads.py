"""Real weights from the hub."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fecam_cli.features import architectures
from fecam_cli.features.backbones import load_backbone, paper_vit
from fecam_cli.features.backbones.hub import DownloadError
from fecam_cli.features.choice import Choice
from fecam_cli.records import GOOGLE_VIT, PAPER_VIT
from fecam_cli.run.photo_defaults import SMALL_NETWORK
from fecam_cli.settings import Settings
from fecam_cli.store.stats import StatsFile
from tests.layouts import write_class_folders
from tests.material import HubAnswerError, stored, unavailable

pytestmark = pytest.mark.slow


def require(name):
    try:
        return load_backbone(Choice(name), Settings())
    except DownloadError as error:
        return unavailable(str(error))


@pytest.fixture
def without_the_papers_weights(monkeypatch):
    build = architectures.build

    def refuse(name, *arguments, pretrained=False, **options):
        if pretrained:
            raise HubAnswerError(403)
        return build(name, *arguments, **options)

    monkeypatch.setattr(architectures, "build", refuse)


def load_stand_in(choice, settings):
    backbone = paper_vit._load_googles(choice, settings)
    return backbone._replace(network=replace(backbone.network, stands_in_for=PAPER_VIT))


def test_a_stored_run_on_googles_weights_goes_on_and_gives_the_reference_features(
    fecam, tmp_path, shared, without_the_papers_weights, monkeypatch
):
    require(GOOGLE_VIT)
    monkeypatch.setitem(sys.modules, "transformers", None)
    tool = [sys.executable, shared / "tools/cifar100.py"]
    for form, path in (("folders", "cifar"), ("features", "reference.npz")):
        subprocess.run([*tool, form, path, "--classes=2", "--train=2", "--test=1"], check=True)
    with monkeypatch.context() as earlier_release:  # which took these weights under that name
        earlier_release.setattr(paper_vit, "load", load_stand_in)
        fecam("extract --dataset cifar --backbone vit_b16_in21k")
    fecam("extract --backbone vit_b16_in21k --force")
    fecam("run --report")
    assert GOOGLE_VIT in fecam("status").out
    assert GOOGLE_VIT in (tmp_path / "fecam-run/report.html").read_text()
    assert "is current" in fecam("extract --backbone vit_b16_in21k").err
    ours, theirs = (
        stored("fecam-run/features/train.h5", "features"),
        np.load("reference.npz")["X_train"],
    )
    assert np.linalg.norm(ours - theirs) < 0.06 * np.linalg.norm(theirs)  # theirs are rounded


def test_an_exact_name_is_never_substituted(fecam, photos, without_the_papers_weights):
    error = fecam(f"extract --dataset photos --backbone {PAPER_VIT}", status=1).err
    assert f"fecam fetch --backbone {PAPER_VIT}" in error


def test_a_hugging_face_model_gives_the_features_of_its_own_pipeline(fecam, tmp_path):
    import transformers

    name = "facebook/dinov2-small"
    require(f"hf:{name}")
    write_class_folders(tmp_path / "photos", "ab", 2, size=300)
    fecam(f"extract --dataset photos --backbone hf:{name} --no-amp")
    file = tmp_path / "photos" / stored("fecam-run/features/test.h5", "ids")[0].decode()
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(
        Image.open(file), return_tensors="pt"
    )
    theirs = (
        transformers.AutoModel.from_pretrained(name)(**inputs).pooler_output[0].detach().numpy()
    )
    ours = stored("fecam-run/features/test.h5", "features")[0]
    assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs)


def test_a_hugging_face_model_says_how_to_install_its_extra(fecam, photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    error = fecam("extract --dataset photos --backbone hf:facebook/dinov2-small", status=1).err
    assert 'pip install ".[hf]"' in error


def test_a_node_with_no_network_works_from_fetched_weights(fecam, photos, tmp_path):
    require("resnet18.a1_in1k")
    fecam("fetch --backbone resnet18.a1_in1k")
    line = "-m fecam_cli extract --dataset photos --backbone resnet18.a1_in1k --img-size 32"

    def offline(**more):
        environment = os.environ | {"HF_HUB_OFFLINE": "1"} | more
        return subprocess.run(
            [sys.executable, *line.split()], env=environment, capture_output=True, text=True
        )

    assert "fecam fetch" in offline(HF_HUB_CACHE=str(tmp_path / "empty")).stderr
    assert offline().returncode == 0


def test_a_first_add_takes_the_default_for_photos_and_needs_no_extra(fecam, monkeypatch):
    require(SMALL_NETWORK)
    monkeypatch.setitem(sys.modules, "transformers", None)
    write_class_folders(Path("photos"), "ab", 2, size=100)
    write_class_folders(Path("small"), "ab", 2)
    for folder, size in (("photos", 224), ("small", 168)):
        fecam(f"add {folder} --run-dir {folder}-run")
        with StatsFile(Path(f"{folder}-run/stats.h5")) as stats:
            network, formula = stats.header.source.network, stats.header.formula
        assert (network.name, network.layers) == (SMALL_NETWORK, [6, 9, 12])
        assert (network.preprocessing.size, formula.rank) == (size, 64)
    fecam("add photos --run-dir small-run")  # a run keeps what it began with
    fecam("add small --img-size 56 --layers last --method fecam --run-dir own")
    assert fecam("status --json --run-dir own").json["network"] == SMALL_NETWORK
    fecam("add small --resize 182x182 --run-dir squashed")  # which is seen whole
    with StatsFile(Path("squashed/stats.h5")) as stats:
        assert stats.header.source.network.preprocessing.size == 182
