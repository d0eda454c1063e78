"""The table of known data sets: their names, their layouts and where they come from."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fecam_cli.data import benchmarks, imagenet
from fecam_cli.data.archives import Archive
from fecam_cli.data.cifar import CIFAR10, CIFAR100
from fecam_cli.data.dataset import Dataset
from fecam_cli.data.holdout import Holdout


def squeezed(name: str) -> str:
    """A name without its case, hyphens, underscores and spaces."""
    return re.sub(r"[-_ ]", "", name.lower())


@dataclass(frozen=True, kw_only=True)
class OnDisk:
    """A data set that is read from a folder."""

    name: str
    classes: int
    aliases: tuple[str, ...] = ()  # for the data set and for its folder
    layout: str  # as shown to the user
    read: Callable[[Path, Holdout], Dataset]
    matches: Callable[[Path], bool]  # the folder can be nothing else
    may_match: Callable[[Path], bool] = lambda _: False  # enough if something names the data set
    drawn_from: str | None = None  # a larger data set that can stand in
    archive: Archive | None = None
    where: str = ""  # to get it, if it cannot be downloaded

    def is_called(self, text: str) -> bool:
        return squeezed(text) in map(squeezed, (self.name, *self.aliases))

    def fits(self, root: Path) -> bool:
        return self.may_match(root) or self.matches(root)


IMAGENET_LAYOUT = """\
train/<wnid>/*.JPEG
val/<wnid>/*.JPEG, or val/*.JPEG with Kaggle's LOC_val_solution.csv"""

_TABLE = (
    OnDisk(
        name="cifar10",
        classes=10,
        aliases=("cifar-10-batches-py", "cifar-10-python"),
        layout="batches.meta, data_batch_1 to data_batch_5 and test_batch, as files",
        read=CIFAR10.read,
        matches=CIFAR10.matches,
        archive=Archive(
            "cifar-10-python.tar.gz",
            "cifar-10-batches-py",
            "c58f30108f718f92721af3b95e74349a",
            "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
        ),
    ),
    OnDisk(
        name="cifar100",
        classes=100,
        aliases=("cifar-100-python",),
        layout="meta, train and test, as files",
        read=CIFAR100.read,
        matches=CIFAR100.matches,
        archive=Archive(
            "cifar-100-python.tar.gz",
            "cifar-100-python",
            "eb9058c3a382ffc7106e4002c42a8d85",
            "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
        ),
    ),
    OnDisk(
        name="tinyimagenet",
        classes=200,
        aliases=("tiny-imagenet-200",),
        layout="train/<wnid>/images/*.JPEG\n"
        "val/images/*.JPEG with val/val_annotations.txt, or val/<wnid>/*.JPEG",
        read=imagenet.read_tiny,
        matches=imagenet.is_tiny,
        may_match=imagenet.has_wnids,
        archive=Archive(
            "tiny-imagenet-200.zip",
            "tiny-imagenet-200",
            "90528d7ca1a48142e341f4ef8d21d0de",
            "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
        ),
    ),
    OnDisk(
        name="imagenet-subset",
        classes=100,
        aliases=("imagenet100", "seed_1993_subset_100_imagenet"),
        layout=IMAGENET_LAYOUT,
        read=imagenet.read_subset,
        matches=imagenet.is_subset,
        may_match=imagenet.has_wnids,
        drawn_from="imagenet1k",
        where="get ImageNet-1k, from which it is drawn, at https://image-net.org",
    ),
    OnDisk(
        name="imagenet1k",
        classes=1000,
        aliases=("imagenet", "imagenet1000", "ilsvrc", "ilsvrc2012"),
        layout=IMAGENET_LAYOUT,
        read=imagenet.read_imagenet1k,
        matches=imagenet.is_imagenet1k,
        may_match=imagenet.has_wnids,
        where="register at https://image-net.org, download ILSVRC2012 and unpack it",
    ),
    OnDisk(
        name="imagenet-r",
        classes=200,
        layout="<wnid>/*.jpg\nor train/<wnid>/*.jpg with test/<wnid>/*.jpg",
        read=imagenet.read_renditions,
        matches=imagenet.is_renditions,
        may_match=imagenet.has_wnids,
        archive=Archive(
            "imagenet-r.tar",
            "imagenet-r",
            "a61312130a589d0ca1a8fca1f2bd3337",
            "https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar",
        ),
    ),
    OnDisk(
        name="core50",
        classes=50,
        aliases=("core50_128x128",),
        layout="s<1 to 11>/o<1 to 50>/*.png",
        read=benchmarks.read_core50,
        matches=benchmarks.is_core50,
        archive=Archive(
            "core50_128x128.zip",
            "core50_128x128",
            "745f3373fed08d69343f1058ee559e13",
            "http://bias.csr.unibo.it/maltoni/download/core50/core50_128x128.zip",
        ),
    ),
    OnDisk(
        name="cub200",
        classes=200,
        aliases=("cub", "CUB_200_2011"),
        layout="images/<class>/*.jpg\nimages.txt and train_test_split.txt",
        read=benchmarks.read_cub,
        matches=benchmarks.is_cub,
        archive=Archive(
            "CUB_200_2011.tgz",
            "CUB_200_2011",
            "97eceeb196236b17998738112f37df78",
            "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
        ),
    ),
    OnDisk(
        name="miniimagenet",
        classes=100,
        layout="images/*.jpg\nsplit/train.csv and split/test.csv",
        read=benchmarks.read_mini,
        matches=benchmarks.is_mini,
        may_match=benchmarks.has_split_tables,
        archive=Archive("miniimagenet.tar", "miniimagenet"),
        where="get miniimagenet.tar by the link at https://github.com/icoz69/CEC-CVPR2021",
    ),
)
ON_DISK = {known.name: known for known in _TABLE}
