"""A checkout of PyCIL, set up to run on a CPU with a small network and a small data set."""

import importlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

URL, COMMIT = "https://github.com/LAMDA-CL/PyCIL", "f3509b8"
DEPTH = 8  # of the ResNet
ITS_NAMES = {"finetune-network": "finetune"}
ITS_MODULES = {"pass": "pa2s"}


def checkout(work: Path) -> Path:
    """The folder in the environment variable PYCIL, or else a clone in the work folder."""
    folder = Path(os.environ.get("PYCIL") or work / "PyCIL")
    if not folder.exists():
        subprocess.run(["git", "clone", "--quiet", URL, folder], check=True)
        subprocess.run(["git", "-C", folder, "checkout", "--quiet", COMMIT], check=True)
    return folder.resolve()


def _read(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    files = [(k, f) for k, each in enumerate(sorted(folder.iterdir())) for f in each.iterdir()]
    images = np.stack([np.asarray(Image.open(file).convert("RGB")) for _, file in files])
    return images, np.array([label for label, _ in files])


def prepare(code: Path, images: Path) -> None:
    """Make PyCIL importable in this process, with these split folders as its CIFAR-100."""
    import torch

    loader = torch.utils.data.DataLoader
    # On few cores its workers, which start anew for each epoch, cost more than they save.
    torch.utils.data.DataLoader = lambda *a, **k: loader(*a, **k | {"num_workers": 0})
    sys.path.insert(0, str(code))
    sys.dont_write_bytecode = True
    sys.stdout = sys.stderr = io.StringIO()  # for its progress bars
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self: self  # its Coil asks for a GPU
    from convs import cifar_resnet, memo_cifar_resnet
    from models.base import BaseLearner
    from utils import data, inc_net

    def download_data(self: Any) -> None:
        self.train_data, self.train_targets = _read(images / "train")
        self.test_data, self.test_targets = _read(images / "test")

    def get_convnet(args: dict[str, Any], pretrained: bool = False) -> Any:
        if args["model_name"] == "memo":
            return getattr(memo_cifar_resnet, f"get_resnet{DEPTH}_a2fc")()
        return cifar_resnet.CifarResNet(cifar_resnet.ResNetBasicblock, DEPTH)

    data.iCIFAR100.download_data, inc_net.get_convnet = download_data, get_convnet
    BaseLearner.save_checkpoint = lambda *_: None


def learner(code: Path, method: str, tasks: list[int], **settings: Any) -> tuple[Any, Any]:
    """PyCIL's model and data for a method. `settings` replace its arguments and its constants."""
    import torch
    from utils import factory
    from utils.data_manager import DataManager

    name = ITS_NAMES.get(method, method)
    args = json.loads((code / f"exps/{name}.json").read_text())
    args |= {"device": [torch.device("cpu")], "seed": 1993, "fixed_memory": False}
    args |= {"init_cls": tasks[0], "increment": tasks[1]} | settings
    vars(importlib.import_module(f"models.{ITS_MODULES.get(name, name)}")).update(settings)
    torch.manual_seed(1)
    data = DataManager("cifar100", True, 1993, tasks[0], tasks[1])
    model = factory.get_model(name, args)
    model._compute_accuracy = lambda *_: 0.0  # it would test the network as it trains
    return model, data
