"""Published experiments, most of them the paper's: the settings and the figures of each."""

import difflib
from dataclasses import dataclass, field, replace
from typing import Any

from fecam_cli.errors import UsageError, some
from fecam_cli.records import PAPER_VIT, PAPER_VIT_ALIAS
from fecam_cli.settings import Settings

Figures = dict[str, float | None]


@dataclass(frozen=True, kw_only=True)
class Preset:
    """One published experiment: the settings that repeat it, and the figures to compare with."""

    benchmark: str
    settings: Settings
    sizes: tuple[int, int]  # training and test images in the real data set
    figure: str  # which one the paper gives: "average_accuracy" or "last_accuracy"
    published: Figures  # by method; ours are under the names that `--method` takes
    implied: dict[str, Any] = field(default_factory=dict)  # defaults that the paper's run shares
    upper_bound: float | None = None
    ablation: tuple[tuple[float, float], ...] = ()  # last and average, in the order of `ablate`
    caveat: str | None = None  # why no run of ours is quite the paper's

    @property
    def method(self) -> str:
        """The method that its paper proposes."""
        return "fecam" if "fecam" in self.published else next(iter(self.published))


_SCRATCH = Settings(backbone="resnet18", epochs=200, lr=0.1, weight_decay=5e-4, recipe="resnet")
_VIT = Settings(backbone=PAPER_VIT, pixel_norm="none", interpolation="bilinear", recipe="vit")
_FEW_SHOT = Settings(shots=5, class_order="natural", gamma1=100, gamma2=100).over(_SCRATCH)

_CIFAR = Settings(dataset="cifar100", img_size=32, augment="cifar")
_TINY = Settings(dataset="tinyimagenet", img_size=56, resize="64", train_size=32, augment="crop")
_SUBSET = Settings(dataset="imagenet-subset", img_size=224, resize="256", augment="imagenet")

# Average accuracy with T = 5, 10 and 20 on CIFAR-100, TinyImageNet and ImageNet-Subset.
_MANY_SHOT: dict[str, tuple[float | None, ...]] = {
    "EWC": (24.5, 21.2, 15.9, 18.8, 15.8, 12.4, None, 20.4, None),
    "LwF-MC": (45.9, 27.4, 20.1, 29.1, 23.1, 17.4, None, 31.2, None),
    "deesil": (60.0, 50.6, 38.1, 49.8, 43.9, 34.1, 67.9, 60.1, 50.5),
    "MUC": (49.4, 30.2, 21.3, 32.6, 26.6, 21.9, None, 35.1, None),
    "SDC": (56.8, 57.0, 58.9, None, None, None, None, 61.2, None),
    "PASS": (63.5, 61.8, 58.1, 49.6, 47.3, 42.1, 64.4, 61.8, 51.3),
    "IL2A": (66.0, 60.3, 57.9, 47.3, 44.7, 40.0, None, None, None),
    "SSRE": (65.9, 65.0, 61.7, 50.4, 48.9, 48.2, None, 67.7, None),
    "fetril": (67.6, 66.6, 63.5, 55.4, 54.3, 53.0, 73.1, 71.9, 69.1),
    "ncm": (64.8, 64.6, 61.5, 54.1, 53.8, 53.6, 72.2, 72.0, 68.4),
    "fecam-common": (68.8, 68.6, 67.4, 56.0, 55.7, 55.5, 75.8, 75.6, 73.5),
    "fecam": (70.9, 70.8, 69.4, 59.6, 59.4, 59.3, 78.3, 78.2, 75.1),
}
# Average accuracy with T = 5 of methods that keep exemplars, on CIFAR-100 and ImageNet-Subset.
_WITH_EXEMPLARS = {
    "iCaRL": (65.4, 62.6),
    "PODNet": (67.8, 73.8),
    "Coil": (None, 59.8),
    "WA": (69.9, 65.8),
    "BiC": (66.1, 66.4),
    "FOSTER": (67.9, 69.9),
    "DER": (73.2, 77.6),
    "MEMO": (None, 76.7),
}
# Last and average accuracy with T = 5, on the same two.
_ABLATION = (
    ((51.6, 64.8), (60.0, 72.2)),
    ((54.4, 66.6), (66.2, 73.6)),
    ((14.6, 29.7), (33.5, 45.1)),
    ((20.6, 36.2), (54.0, 65.6)),
    ((44.6, 59.3), (39.9, 56.9)),
    ((52.1, 62.8), (56.5, 67.3)),
    ((55.2, 66.9), (64.0, 74.1)),
    ((55.4, 65.9), (58.1, 68.5)),
    ((62.1, 70.9), (70.9, 78.3)),
)
# Last accuracy on CIFAR-100, ImageNet-R and CORe50.
_WITH_VIT = {
    "finetune": (17.7, 39.5, None),
    "FT (whole network)": (33.6, 28.9, None),
    "EWC": (47.0, 35.0, 74.8),
    "LwF": (60.7, 38.5, 75.5),
    "L2P": (83.8, 61.6, 78.3),
    "ncm": (83.7, 55.7, 85.4),
    "fecam": (85.7, 63.7, 89.9),
    "Joint (whole network)": (90.9, 79.1, None),
}


def method_called(name: str) -> str:
    """Return fecam's name for a method in these tables, such as "iCaRL (keeps exemplars)"."""
    if name == "FT (whole network)":
        return "finetune-network"
    return name.removesuffix(" (keeps exemplars)").lower()


def _figures_in_column(table: dict[str, Any], index: int, suffix: str = "") -> Figures:
    """Return each method's figure in one column of a table, with `suffix` after its name."""
    return {method + suffix: row[index] for method, row in table.items()}


def _many_shot_presets() -> dict[str, Preset]:
    """Return the nine ResNet-18 presets: three data sets, with 5, 10 and 20 later tasks."""
    datasets = [
        ("CIFAR-100", _CIFAR, 100, (50_000, 10_000), "small", 79.2),
        ("TinyImageNet", _TINY, 200, (100_000, 10_000), "small", 66.1),
        ("ImageNet-Subset", _SUBSET, 100, (128_856, 5_000), "small-pool", 81.2),
    ]
    presets: dict[str, Preset] = {}
    for title, data, classes, sizes, stem, bound in datasets:
        for tasks in (5, 10, 20):
            base = 40 if (classes, tasks) == (100, 20) else classes // 2
            protocol = Settings(init_cls=base, increment=(classes - base) // tasks, seed=1993)
            column = len(presets)  # they are made in the order of the table's columns
            presets[f"{data.dataset}-t{tasks}"] = Preset(
                benchmark=f"{title}, T = {tasks}, ResNet-18",
                settings=protocol.over(data).over(_SCRATCH),
                sizes=sizes,
                figure="average_accuracy",
                published=_figures_in_column(_MANY_SHOT, column),
                implied={"class_order": "shuffled", "stem": stem, "batch_size": 128},
                upper_bound=bound,
            )
    for index, name in enumerate(("cifar100-t5", "imagenet-subset-t5")):
        exemplars = _figures_in_column(_WITH_EXEMPLARS, index, " (keeps exemplars)")
        presets[name] = replace(
            presets[name],
            published=presets[name].published | exemplars,
            ablation=tuple(row[index] for row in _ABLATION),
        )
    return presets


def _vit_preset(
    column: int, title: str, sizes: tuple[int, int], caveat: str | None = None, **settings: Any
) -> Preset:
    """Return a ViT-B/16 preset, whose figures are in that column of `_WITH_VIT`."""
    return Preset(
        benchmark=f"{title}, ViT-B/16",
        caveat=caveat,
        settings=Settings(**settings).over(_VIT),
        sizes=sizes,
        figure="last_accuracy",
        published=_figures_in_column(_WITH_VIT, column),
        implied={"img_size": 224, "class_order": settings.get("class_order")},
    )


def _few_shot_preset(
    title: str, sizes: tuple[int, int], figure: float, settings: Settings
) -> Preset:
    """Return a five-shot preset, for which `figure` is FeCAM's published average accuracy."""
    return Preset(
        benchmark=f"{title}, 5 shots, ResNet-18",
        settings=settings.over(_FEW_SHOT),
        sizes=sizes,
        figure="average_accuracy",
        published={"fecam": figure},
        caveat="the paper's backbone was trained by ALICE, and its figure is quoted at second hand",
    )


_SIXTY_BASE_CLASSES = Settings(init_cls=60, increment=5)
PRESETS = _many_shot_presets() | {
    "cifar100-vit": _vit_preset(
        0,
        "CIFAR-100, 10 x 10",
        (50_000, 10_000),
        dataset="cifar100",
        init_cls=10,
        increment=10,
        class_order="natural",
        resize="224x224",
    ),
    "cifar100-pycil": Preset(
        benchmark="PyCIL's CIFAR-100, 50 + 5 x 10, ResNet-32",
        settings=Settings(
            backbone="resnet32", augment="jitter", head="linear", init_cls=50, increment=10
        ).over(Settings(seed=1993, memory=2000).over(_CIFAR).over(_SCRATCH)),
        sizes=(50_000, 10_000),
        figure="last_accuracy",
        published={
            **{"icarl": 52, "replay": 41, "wa": 56, "bic": 49},
            **{"podnet": 55, "coil": 41, "der": 62, "memo": 63},
        },
        implied={"class_order": "shuffled", "batch_size": 128},
        caveat="its figures are read off PyCIL's charts",
    ),
    "cifar100-ranpac": Preset(
        benchmark="RanPAC's CIFAR-100, 10 x 10, ViT-B/16 adapted on the first task",
        settings=Settings(
            dataset="cifar100",
            init_cls=10,
            increment=10,
            seed=1993,
            backbone=PAPER_VIT_ALIAS,
            adapt=True,
            method="fecam-pooled",
        ),
        sizes=(50_000, 10_000),
        figure="last_accuracy",
        published={"ranpac": 92.2},
        implied={"img_size": 224, "class_order": "shuffled"},
        caveat="its adapters and their training are fecam's, and not those of McDonnell et al.",
    ),
    "imagenet-r-vit": _vit_preset(
        1,
        "ImageNet-R, 10 x 20",
        (24_000, 6_000),
        dataset="imagenet-r",
        init_cls=20,
        increment=20,
        class_order="natural",
        resize="256",
        gamma1=10,
        gamma2=10,
        caveat="the paper's split followed its authors' file system, and cannot be repeated",
    ),
    "core50-vit": _vit_preset(
        2,
        "CORe50, 8 domains",
        (119_894, 44_972),
        dataset="core50",
        scenario="domain",
        merge="halves",
        resize="256",
    ),
    "cifar100-fewshot": _few_shot_preset(
        "CIFAR-100", (50_000, 10_000), 64.8, _SIXTY_BASE_CLASSES.over(_CIFAR)
    ),
    "miniimagenet-fewshot": _few_shot_preset(
        "miniImageNet",
        (50_000, 10_000),
        66.9,
        replace(_SIXTY_BASE_CLASSES, dataset="miniimagenet", img_size=84, resize="92x92"),
    ),
    "cub200-fewshot": _few_shot_preset(
        "CUB-200-2011",
        (5_994, 5_794),
        66.8,
        Settings(dataset="cub200", init_cls=100, increment=10, pretrained=True, lr=0.01, epochs=80),
    ),
}


def find_preset(name: str) -> Preset:
    """Return the preset with this name, or raise an error that suggests similar ones."""
    if name not in PRESETS:
        close = difflib.get_close_matches(name, PRESETS)
        hint = f"did you mean {some(close)}? " if close else ""
        raise UsageError(
            f"there is no preset '{name}'", f"{hint}`fecam init --list` shows them all"
        )
    return PRESETS[name]
