"""PyCIL trains, and at some of its steps our learner gets the same weights and the same batch."""

import copy
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import pycil
from benchmarks.inputs import Inputs
from benchmarks.measuring import apart, check
from fecam_cli.features.cifar_resnet import CifarResNet
from fecam_cli.training.learner import Learner
from fecam_cli.training.learners import learner_named
from fecam_cli.training.learners.coil import transport
from fecam_cli.training.trainer import Batch

METHODS = (
    *("finetune-network", "ewc", "lwf", "pass", "il2a", "replay", "icarl"),
    *("wa", "bic", "podnet", "coil", "der", "memo", "foster"),
)
OLD, NEW, MEMORY = 6, 4, 60
_OUR_NAMES = {
    "conv_1_3x3": "conv1",
    "bn_1": "bn1",
    "final_stage": "layer3",
    **{f"stage_{k}": f"layer{k}" for k in (1, 2, 3)},
    **{
        f"{kind}_{ours}": f"{kind}{k}"
        for kind in ("conv", "bn")
        for k, ours in ((1, "a"), (2, "b"))
    },
}


def _renamed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A backbone's tensors under our names, less the layer that PyCIL never uses."""
    return {
        re.sub(r"\w+", lambda word: _OUR_NAMES.get(word[0], word[0]), name): tensor
        for name, tensor in tensors.items()
        if not name.startswith("fc.")
    }


def _load_backbone(ours: nn.Module, *theirs: nn.Module) -> None:
    ours.load_state_dict({k: v for part in theirs for k, v in _renamed(part.state_dict()).items()})


def _load_head(method: str, ours: Any, network: Any) -> None:
    fc = network.fc
    if method == "podnet":
        parts = [fc.fc1, fc.fc2] if hasattr(fc, "fc1") else [fc]
        for proxies, part in zip(ours.proxies, parts, strict=True):
            proxies.copy_(part.weight.view_as(proxies))
        ours.scale.copy_(fc.sigma)
    elif method == "coil":
        ours.load_state_dict({"directions": fc.weight, "scale": fc.sigma})
    else:
        linear = ours.linear if method == "bic" else ours
        linear.load_state_dict({k: v[: len(linear.bias)] for k, v in fc.state_dict().items()})


def _load(method: str, ours: Any, theirs: Any) -> None:
    """Give our learner the weights, and all else that PyCIL's has learned."""
    network = theirs._network
    if method in ("der", "memo"):
        shared = [network.TaskAgnosticExtractor] if method == "memo" else []
        old, new = network.AdaptiveExtractors if shared else network.convnets
        _load_backbone(ours.network.backbone.newest, *shared, new)
        _load_backbone(ours.network.backbone.frozen[0], old.final_stage if shared else old)
        ours.network.head.load_state_dict(network.fc.state_dict())
        ours.side_head.load_state_dict(network.aux_fc.state_dict())
    elif method == "foster":
        _load_backbone(ours.previous.backbone, network.convnets[0])
        _load_backbone(ours.booster.backbone, network.convnets[1])
        heads = ours.previous.head, ours.booster.head, ours.side_head
        for head, fc in zip(heads, (network.oldfc, network.fc, network.fe_fc), strict=True):
            head.load_state_dict(fc.state_dict())
        ours.counts = torch.tensor([MEMORY / OLD] * OLD + [500] * NEW)
        if theirs._snet:
            _load_backbone(ours.network.backbone, theirs._snet.convnets[0])
            ours.network.head.load_state_dict(theirs._snet.fc.state_dict())
    else:
        for own, other in (("network", network), ("previous", theirs._old_network)):
            if other is not None and hasattr(ours, own):
                _load_backbone(getattr(ours, own).backbone, other.convnet)
                _load_head(method, getattr(ours, own).head, other)

    if method == "ewc":

        def in_our_order(tensors: dict[str, Tensor]) -> list[Tensor]:
            own = {k.removeprefix("convnet."): v for k, v in tensors.items() if "convnet." in k}
            named = {f"backbone.{name}": tensor for name, tensor in _renamed(own).items()}
            named |= {"head.weight": tensors["fc.weight"], "head.bias": tensors["fc.bias"]}
            return [named[name] for name, _ in ours.previous.named_parameters()]

        ours.fisher = torch.cat([each.flatten() for each in in_our_order(theirs.fisher)])
        for parameter, old in zip(
            ours.previous.parameters(), in_our_order(theirs.mean), strict=True
        ):
            parameter.copy_(old)
    if method in ("pass", "il2a"):
        ours.means = torch.tensor(np.array(theirs._protos))
    if method == "pass":
        ours.variances = torch.tensor(theirs._radiuses).float()
    if method == "il2a":
        ours.covariances = torch.tensor(np.array(theirs._covs)).float()
        ours.pair_head.load_state_dict(
            {k: v[OLD + NEW :] for k, v in network.fc.state_dict().items()}
        )


def _our_learner(method: str) -> Learner:
    """A learner in its second task, with the parts that learn there in training mode."""
    learner = learner_named(method)()
    learner.build(CifarResNet(pycil.DEPTH), 64)
    for number, (old, classes) in enumerate([(0, OLD), (OLD, OLD + NEW)]):
        task = {"number": number, "old": old, "first": old, "classes": classes}
        learner.task = SimpleNamespace(**task, old_share=old / classes)
        if number and learner.NEEDS_PREVIOUS:
            learner.previous = copy.deepcopy(learner.network)
        learner.grow()
    learner.train()
    for name, module in learner.named_modules():
        if name == "previous" or name.endswith("frozen"):
            module.eval()
    return learner


@torch.no_grad()
def _our_loss(method: str, step: dict[str, Any], draws: dict[str, np.ndarray]) -> float:
    """Our loss at one of PyCIL's steps, of which `step` has the local variables."""
    theirs, ours = step["self"], _our_learner(method)
    _load(method, ours, theirs)
    images, labels = step["inputs"], step["targets"]
    if method == "pass":  # it has made the rotations already
        images, labels = images[::4], labels[::4] // 4
    if method in ("pass", "il2a"):
        ours.old_labels = lambda _: torch.from_numpy(draws["choice"])
        ours.with_mixes = lambda batch: batch  # its batch has the mixes already
    if method == "coil":
        means = torch.from_numpy(theirs._ot_prototype_means[: OLD + NEW]).float()
        new_directions = nn.functional.normalize(ours.network.head.directions[OLD:])
        old_directions = nn.functional.normalize(ours.previous.head.directions)
        ours.carried = transport(means[:OLD], means[OLD:], ours.entropy) @ old_directions
        ours._carry = lambda *_: transport(means[OLD:], means[:OLD], ours.entropy) @ new_directions
    batch = Batch(images, labels, step["i"], step["epoch"], epochs=2)
    if "dark_logits" in step:
        ours.booster.eval()
        return float(ours.compression_loss(batch))
    with patch("torch.randn_like", lambda _: torch.from_numpy(draws["normal"]).float()):
        return float(ours.loss(batch))


def _largest_difference(code: Path, method: str) -> tuple[int, float]:
    """Train two tasks in PyCIL. Return how many steps were compared, and the worst difference."""
    epochs = dict.fromkeys(("epochs", "boosting_epochs", "compression_epochs", "ft_epochs"), 2)
    epochs |= dict.fromkeys(("init_epoch", "init_epochs"), 1)
    theirs, data = pycil.learner(code, method, [OLD, NEW], memory_size=MEMORY, **epochs)
    if method in ("finetune-network", "ewc", "lwf", "pass", "il2a"):
        theirs._memory_size = 0
    differences, draws, backward = [], {}, Tensor.backward

    def recorded(name: str) -> Any:
        draw = getattr(np.random, name)

        def record(*arguments: Any, **keywords: Any) -> Any:
            draws[name] = draw(*arguments, **keywords)
            return draws[name]

        return patch(f"numpy.random.{name}", record)

    def compare_and_go_on(loss: Tensor) -> None:
        step = sys._getframe(1).f_locals
        is_ours_too = "epoch" in step and step.get("stage") != "bias_correction"
        # Our Coil carries its directions at step 0, and the learner here is new at each step.
        if theirs._cur_task == 1 and is_ours_too and (method != "coil" or step["i"] == 0):
            differences.append(abs(_our_loss(method, step, draws) / loss.item() - 1))
        backward(loss)

    with (
        recorded("choice"),
        recorded("normal"),
        patch.object(Tensor, "backward", compare_and_go_on),
    ):
        theirs.incremental_train(data)
        theirs.after_task()
        theirs.incremental_train(data)
    return len(differences), max(differences)


def _all_differences(code: Path, images: Path) -> dict[str, tuple[int, float]]:
    pycil.prepare(code, images)
    return {method: _largest_difference(code, method) for method in METHODS}


def against_ours(inputs: Inputs) -> None:
    images = inputs.subset("cifar100", 10, train=("train", slice(30)), test=("test", slice(2)))
    found = apart(_all_differences, pycil.checkout(inputs.work), images)
    for method, (steps, difference) in found.items():
        check(f"{method}, the largest relative difference in {steps} steps", difference, most=1e-4)
