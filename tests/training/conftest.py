import shutil
from pathlib import Path

import pytest

from fecam_cli import Run
from tests.layouts import write_class_folders

BASE = {"backbone": "resnet8", "tasks": 3, "epochs": 2, "batch_size": 16, "augment": "jitter"}


@pytest.fixture(scope="session")
def miniature_base(tmp_path_factory):
    """A run with a base checkpoint for three tasks of two classes, and a tiny ViT beside it."""
    import timm
    import torch
    from safetensors.torch import save_file

    folder = tmp_path_factory.mktemp("learners")
    for seed, (split, count) in enumerate({"train": 10, "test": 3}.items()):
        write_class_folders(folder / "data" / split, "abcdef", count, size=8, seed=seed)
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit", img_size=32).state_dict(), folder / "vit.safetensors")
    Run(folder / "run").train_base(dataset=folder / "data", amp=False, **BASE)
    return folder


@pytest.fixture
def row_of(fecam, miniature_base, monkeypatch):
    """Puts that run here. Gives a learner's row, with settings that make it short."""
    monkeypatch.setattr("fecam_cli.training.learners.muc.UNLABELLED_IMAGES", 20)
    shutil.copytree(miniature_base / "run", Path("fecam-run"))
    vit = f",backbone=test_vit,checkpoint={miniature_base / 'vit.safetensors'},img_size=32"
    more = {
        "l2p": f"{vit},pooling=token,batch_size=8",
        "foster": ",compression_epochs=1",
        "lwf-mc": ",lr=0.5",
    }
    return lambda name: f"{name}={name}(epochs=2{more.get(name, '')})"
