"""From a name or a path to a data set."""

import re
from pathlib import Path

from fecam_cli.data.cifar import CIFAR10, CIFAR100
from fecam_cli.data.dataset import Dataset
from fecam_cli.data.digits import read_digits
from fecam_cli.data.holdout import Holdout
from fecam_cli.errors import FecamError

KNOWN = {"digits": None, "cifar10": CIFAR10, "cifar100": CIFAR100}


def known_name(text: str) -> str | None:
    name = re.sub(r"[-_ ]", "", text.lower())
    return name if name in KNOWN else None


def open_dataset(
    name_or_path: str,
    *,
    data_dir: Path | None = None,
    test_fraction: float = 0.2,
    split_seed: int = 1993,
    by_domain: bool = False,
    download: bool = True,
) -> Dataset:
    name = known_name(name_or_path)
    if name == "digits":
        return read_digits(Holdout(test_fraction, split_seed))
    top = (data_dir or Path()) if name else Path(name_or_path)
    for root in (top, top / "cifar-100-python", top / "cifar-10-batches-py"):
        for cifar in (CIFAR10, CIFAR100):
            if name in (None, cifar.name) and cifar.matches(root):
                return cifar.read(root)
    raise FecamError(f"{name_or_path} is not in {top}: name its folder with --data-dir")
