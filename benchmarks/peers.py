"""The peers, used as their own documentation suggests. Their imports and reading are not timed."""

import multiprocessing
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.inputs import VIT, Arrays
from fecam_cli import machine

AVALANCHE_BATCHES = (500, 1000, 2000, 3500, 5000, 10_000)


def avalanche(arrays: Arrays, tasks: list[list[int]]) -> tuple[float, float, int]:
    """Seconds for the whole protocol, the last accuracy, and the batch size that was fastest."""
    import torch
    from avalanche.models.fecam import FeCAMClassifier, compute_covariance, compute_means

    warnings.simplefilter("ignore")
    x, y, queries, truth = map(torch.from_numpy, arrays)

    def learn(model: Any, classes: list[int]) -> None:
        rows = torch.isin(y, torch.tensor(classes))
        features = model.apply_transforms(x[rows])
        model.update_class_means_dict(compute_means(features, y[rows]))
        covariances = compute_covariance(features, y[rows])
        model.update_class_cov_dict(model.apply_cov_transforms(covariances))

    def accuracy(model: Any, classes: list[int], batch: int) -> float:
        rows = torch.isin(truth, torch.tensor(classes))
        found = torch.cat([model(part).argmax(dim=1) for part in queries[rows].split(batch)])
        return 100 * float((found == truth[rows]).float().mean())

    seen = [[k for task in tasks[: step + 1] for k in task] for step in range(len(tasks))]
    probe = FeCAMClassifier()
    learn(probe, tasks[0][:1])  # its cost is the same for every class

    def cost(batch: int) -> float:
        began = time.perf_counter()
        for classes in seen:
            accuracy(probe, classes, batch)
        return time.perf_counter() - began

    best = min(AVALANCHE_BATCHES, key=cost)
    model, began = FeCAMClassifier(), time.perf_counter()
    for task, classes in zip(tasks, seen, strict=True):
        learn(model, task)
        last = accuracy(model, classes, best)
    return time.perf_counter() - began, last, best


def qda(arrays: Arrays) -> tuple[float, float]:
    """Seconds for the last step alone, and its accuracy."""
    from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

    x, y, queries, truth = arrays
    began = time.perf_counter()
    # With fewer samples than dimensions, only the eigen solver can fit a class.
    model = QuadraticDiscriminantAnalysis(solver="eigen", shrinkage=0.75).fit(np.sqrt(x), y)
    hits = model.predict(np.sqrt(queries)) == truth
    return time.perf_counter() - began, 100 * float(hits.mean())


def _device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def timm_loop(backbone: str, folders: list[Path]) -> tuple[float, np.ndarray]:
    """Images per second in float32, and the features."""
    import torch
    from torch.utils.data import ConcatDataset, DataLoader
    from torchvision import datasets, transforms

    from fecam_cli.features.backbones import load_backbone
    from fecam_cli.features.choice import Choice
    from fecam_cli.settings import Settings

    loaded = load_backbone(Choice(backbone), Settings())  # timm's own module, not yet tuned
    how, model = loaded.network.preprocessing, loaded.module.eval().to(_device())
    resize = transforms.Resize(how.size, transforms.InterpolationMode(how.interpolation))
    steps = transforms.Compose(
        [resize, transforms.ToTensor(), transforms.Normalize(how.mean, how.std)]
    )
    images: Any = ConcatDataset([datasets.ImageFolder(folder, steps) for folder in folders])
    began = time.perf_counter()
    with torch.no_grad():
        loader = DataLoader(
            images,
            32 if backbone == VIT else 64,
            num_workers=machine.cpus(),
            multiprocessing_context="fork",
        )
        features = torch.cat([model(batch.to(_device())).cpu() for batch, _ in loader])
    return len(images) / (time.perf_counter() - began), features.numpy()


def _timm_with_photos(name: str, size: int, folder: Path, batch: int) -> tuple[Any, Any]:
    """timm's pretrained model, and a plain loader of a folder's photos with timm's transform."""
    import timm
    from torch.utils.data import DataLoader
    from torchvision import datasets

    model = timm.create_model(name, pretrained=True, num_classes=0, img_size=size).eval()
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, size, size)}
    images = datasets.ImageFolder(folder, timm.data.create_transform(**config))
    workers = {"num_workers": machine.cpus(), "multiprocessing_context": "fork"}
    return model, DataLoader(images, batch, **workers)


def timm_on_photos(name: str, size: int, folder: Path) -> tuple[float, np.ndarray]:
    """Images per second of a plain loop on the CPU in float32, and the features."""
    import torch

    model, loader = _timm_with_photos(name, size, folder, batch=32)
    began = time.perf_counter()
    with torch.no_grad():
        features = torch.cat([model(batch) for batch, _ in loader]).numpy()
    return len(features) / (time.perf_counter() - began), features


def openvino_on_photos(name: str, size: int, folder: Path) -> tuple[float, np.ndarray]:
    """The same for OpenVINO in float32, with a queue of single images, which is its fastest way."""
    sys.modules["openvino_telemetry"] = None  # or importing OpenVINO would report to its maker
    import openvino
    import torch

    model, loader = _timm_with_photos(name, size, folder, batch=1)
    example = torch.zeros(1, 3, size, size)
    with warnings.catch_warnings(action="ignore"):  # of torch's tracer
        graph = openvino.convert_model(model, example_input=example, input=list(example.shape))
    hints = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_PRECISION_HINT": "f32"}
    queue = openvino.AsyncInferQueue(openvino.Core().compile_model(graph, "CPU", hints))
    features = np.zeros((len(loader), model.num_features), np.float32)

    def keep(request: Any, row: int) -> None:
        features[row] = request.get_output_tensor().data[0]

    queue.set_callback(keep)
    began = time.perf_counter()
    for row, (image, _) in enumerate(loader):
        queue.start_async({0: image.numpy()}, row)
    queue.wait_all()
    return len(features) / (time.perf_counter() - began), features


def timms_own_loop(name: str, weights: Path, folder: Path, size: int) -> tuple[float, np.ndarray]:
    """Images per second and features, by timm's loader; on a GPU, with prefetching and AMP."""
    import timm
    import torch

    multiprocessing.set_start_method(
        "fork", force=True
    )  # as in a script, whose workers start at once
    device, on_gpu = torch.device(_device()), _device() == "cuda"
    model = timm.create_model(name, num_classes=0, checkpoint_path=str(weights))
    model = model.eval().to(device, memory_format=torch.channels_last)
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, size, size)}
    images = timm.data.create_dataset("", str(folder))
    loader = timm.data.create_loader(
        images,
        batch_size=256,
        num_workers=machine.cpus(),
        use_prefetcher=on_gpu,
        device=device,
        **config,
    )
    began = time.perf_counter()
    with torch.inference_mode(), torch.autocast(device.type, enabled=on_gpu):
        batches = [
            model(batch.contiguous(memory_format=torch.channels_last)) for batch, _ in loader
        ]
        features = torch.cat(batches).float().cpu().numpy()
    return len(images) / (time.perf_counter() - began), features


def torchvision_loop(folder: Path, batch_size: int) -> tuple[float, float]:
    """Images per second of the paper's recipe in float32, and the first epoch's mean loss."""
    import torch
    from torch import nn
    from torch.nn import functional
    from torch.utils.data import DataLoader
    from torchvision import datasets, models, transforms

    steps = transforms.Compose(
        [
            transforms.RandomCrop(32, padding=4),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(brightness=63 / 255),
            transforms.AutoAugment(transforms.AutoAugmentPolicy.CIFAR10),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    images = datasets.ImageFolder(folder, steps)
    model = models.resnet18(num_classes=len(images.classes))
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    directions, model.fc = model.fc.to(_device()).weight, nn.Identity()
    scale = nn.Parameter(torch.ones(1, device=_device()))
    parameters = [*model.to(_device()).parameters(), directions, scale]
    optimizer = torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=5e-4)
    losses, moments = [], []
    for batch, labels in DataLoader(
        images, batch_size, shuffle=True, num_workers=machine.cpus(), multiprocessing_context="fork"
    ):
        features = functional.normalize(model(batch.to(_device())))
        scores = scale * features @ functional.normalize(directions).T
        loss = functional.cross_entropy(scores, labels.to(_device()))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        moments.append(time.perf_counter())
    warm_rate = (len(images) - batch_size) / (moments[-1] - moments[0])
    return warm_rate, float(np.mean(losses))
