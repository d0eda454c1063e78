"""At each step of a real training, a learner's loss is its formula, written out image by image."""

from itertools import combinations
from math import exp, log, sqrt

import numpy as np
import pytest
import torch
from numpy.linalg import norm

from fecam_cli.settings import LEARNERS
from fecam_cli.training.trainer import Trainer

pytestmark = pytest.mark.slow


def array(tensor):
    return tensor.detach().double().numpy()


def softmax(logits):
    return np.exp(logits - logits.max()) / np.exp(logits - logits.max()).sum()


def cosine(a, b):
    return a @ b / (norm(a) * norm(b))


def each_ce(logits, labels):
    return np.array([logits[i].max() + log(np.exp(logits[i] - logits[i].max()).sum()) - logits[i, y]
                     for i, y in enumerate(labels)])  # fmt: skip


def ce(logits, labels):
    return each_ce(logits, labels).mean()


def kd(logits, teacher, weights=1):
    total = 0
    for ours, theirs in zip(logits, teacher, strict=True):
        target = weights * softmax(theirs / 2)
        total -= (target / target.sum() * np.log(softmax(ours / 2))).sum()
    return total / len(logits)


def linear(head, features):
    return features @ array(head.weight).T + array(head.bias)


class Step:
    """What the formulas are made of. In the last task there are 4 old classes and 2 new ones."""

    def __init__(self, learner, batch):
        self.learner, self.batch, self.x, self.y = (
            learner,
            batch,
            batch.images,
            batch.labels.numpy(),
        )
        self.z, self.logits = (
            array(learner.network.features(self.x)),
            array(learner.network(self.x)),
        )
        if learner.NEEDS_PREVIOUS:
            self.old_z = array(learner.previous.features(self.x))
            self.old_logits = array(learner.previous(self.x))

    @property
    def own_ce(self):
        return ce(self.logits[:, 4:], self.y - 4)

    @property
    def kd(self):
        return kd(self.logits[:, :4], self.old_logits)

    def old_means(self, count):
        labels = torch.randint(4, (count,)).numpy()
        return array(self.learner.means)[labels], labels


def ewc(s):
    fisher, penalty = iter(array(s.learner.fisher)), 0
    pairs = zip(s.learner.network.parameters(), s.learner.previous.parameters(), strict=True)
    for new, old in pairs:
        changes = (array(new)[: len(old)] - array(old)).ravel()
        penalty += np.fromiter(fisher, float, len(changes)) @ changes**2
    return s.own_ce + 1000 / 2 * penalty


def lwf_mc(s):
    total = 0
    for (i, k), logit in np.ndenumerate(s.logits):
        target = 1 / (1 + exp(-s.old_logits[i, k])) if k < 4 else k == s.y[i]
        total += target * log(1 + exp(-logit)) + (1 - target) * log(1 + exp(logit))
    return total / len(s.y) / 100


def muc(s):
    heads = zip(s.learner.old_side_heads, s.learner.previous_side_heads, strict=True)
    side = np.mean([kd(linear(head, s.z), linear(old, s.old_z)) for head, old in heads])
    return s.own_ce / 3 + 2 / 3 * (s.kd + side)


def muc_side(s):
    heads, unlabelled = s.learner.side_heads, s.learner._unlabelled
    chances = [np.array([softmax(row) for row in linear(head, unlabelled)]) for head in heads]
    disagreement = sum(np.abs(a - b).mean() for a, b in combinations(chances, 2))
    return sum(ce(linear(head, s.z), s.y - 4) for head in heads) - disagreement


def pass_(s):
    learner, head = s.learner, s.learner.network.head
    turned = [np.rot90(image, turn, (1, 2)) for image in s.x.numpy() for turn in range(4)]
    images = torch.from_numpy(np.stack(turned))
    z, old_z = (array(each.features(images)) for each in (learner.network, learner.previous))
    labels = [4 * y + turn for y in s.y for turn in range(4)]
    means, old = s.old_means(2 * learner.batch_size)
    drawn = means + sqrt(array(learner.variances).mean()) * array(torch.randn(means.shape))
    rehearsal = ce(linear(head, drawn) / 0.1, 4 * old)
    return ce(linear(head, z) / 0.1, labels) + 10 * norm(z - old_z) + 10 * rehearsal


def il2a(s):
    learner, head = s.learner, s.learner.network.head
    s = Step(learner, learner.with_mixes(s.batch))
    logits = np.hstack([s.logits, linear(learner.pair_head, s.z)])
    means, old = s.old_means(learner.batch_size)
    widened, w = linear(head, means), array(head.weight)
    for i, c in enumerate(old):
        for j in range(6):
            widened[i, j] += 2.5 / 2 * (w[j] - w[c]) @ array(learner.covariances[c]) @ (w[j] - w[c])
    return ce(logits / 0.1, s.y) + 10 * norm(s.z - s.old_z) + 10 * ce(widened / 0.1, old)


def ssre(s):
    learner, head = s.learner, s.learner.network.head

    def beside(branch):
        convolve = torch.nn.functional.conv2d
        return lambda conv, inputs, output: output + convolve(inputs[0], branch, stride=conv.stride)

    convolutions = [m for m in learner.network.modules() if isinstance(m, torch.nn.Conv2d)]
    pairs = zip(convolutions, learner.branches, strict=True)
    hooks = [conv.register_forward_hook(beside(branch)) for conv, branch in pairs]
    z = array(learner.network.features(s.x))
    for hook in hooks:
        hook.remove()
    likeness = np.array([max(cosine(row, mean) for mean in array(learner.means)) for row in z])
    means, old = s.old_means(learner.batch_size)
    learning = ((1 - likeness) * each_ce(linear(head, z) / 0.1, s.y)).mean()
    return learning + likeness @ norm(z - s.old_z, axis=1) + 10 * ce(linear(head, means) / 0.1, old)


def l2p(s):
    prompted, features, pulls = s.learner.network.backbone, [], []
    vit = prompted.vit
    for image in s.x[:, None]:
        cosines = np.array([cosine(array(vit(image))[0], key) for key in array(prompted.keys)])
        nearest = np.argsort(-cosines)[:5]
        patches = vit.patch_embed(image).flatten(1, 2)
        tokens = torch.cat([vit.cls_token, patches], dim=1) + vit.pos_embed
        tokens = torch.cat([*(prompted.prompts[k][None] for k in nearest), tokens], dim=1)
        features.append(array(vit.norm(vit.blocks(tokens)))[0, :25].mean(axis=0))
        pulls.append(cosines[nearest].sum())
    logits = linear(s.learner.network.head, np.array(features))
    return ce(logits[:, 4:], s.y - 4) - 0.1 * np.mean(pulls)


def bic(s):
    head = s.learner.network.head
    logits = array(head.scales) * linear(head.linear, s.z) + array(head.shifts)
    return ce(logits, s.y) / 3 + 2 / 3 * s.kd


def podnet(s):
    def stages(backbone):
        maps = backbone.bn1(backbone.conv1(s.x)).relu()
        for stage in (backbone.layer1, backbone.layer2, backbone.layer3):
            maps = stage(maps)
            sums = [np.append(m.sum(axis=1), m.sum(axis=2)) for m in array(maps) ** 2]
            yield [each / norm(each) for each in sums]

    head, nca = s.learner.network.head, 0
    for z, y in zip(s.z, s.y, strict=True):
        classes = [[cosine(z, p) for p in each] for task in head.proxies for each in array(task)]
        logits = float(head.scale) * np.array([softmax(np.array(c)) @ c for c in classes])
        nca += -logits[y] + log(exp(logits.max()) + np.exp(np.delete(logits, y)).sum())
    new, old = stages(s.learner.network.backbone), stages(s.learner.previous.backbone)
    pod = np.mean([norm(np.subtract(a, b), axis=1) for a, b in zip(new, old, strict=True)])
    turn = np.mean([1 - cosine(a, b) for a, b in zip(s.z, s.old_z, strict=True)])
    return nca / len(s.y) + sqrt(6 / 2) * (5 * pod + turn)


def coil(s):
    cosines = np.array([[cosine(z, w) for w in array(s.learner.carried)] for z in s.z])
    term = (
        (1 / 2) ** 2 * kd(cosines, s.old_logits) if s.batch.epoch else kd(s.logits[:, 4:], cosines)
    )
    return ce(s.logits, s.y) / 3 + 2 / 3 * s.kd + 0.001 * term


def expanding(s, old_features):
    new = array(s.learner.network.backbone.newest(s.x))
    logits = linear(s.learner.network.head, np.hstack([*map(array, old_features), new]))
    side_labels = [0 if y < 4 else y - 3 for y in s.y]
    return ce(logits, s.y) + ce(linear(s.learner.side_head, new), side_labels)


def memo(s):
    newest = s.learner.network.backbone.newest
    shared = newest.layer2(newest.layer1(newest.bn1(newest.conv1(s.x)).relu()))
    return expanding(s, [stage(shared).mean((2, 3)) for stage in s.learner.network.backbone.frozen])


def boosted(s, beta):
    new = array(s.learner.booster.backbone(s.x))
    weights = np.array([(1 - beta) / (1 - beta**n) for n in (3, 3, 3, 3, 10, 10)])
    return new, linear(s.learner.booster.head, np.hstack([s.old_z, new])), weights / weights.mean()


def foster(s):
    new, logits, weights = boosted(s, 0.96)
    side = ce(linear(s.learner.side_head, new), s.y)
    return ce(logits / weights, s.y) + side + kd(logits[:, :4], s.old_logits)


def fecam_drift(s):
    new, old = (z - z.mean(axis=0) for z in (s.z, s.old_z))
    new, old = (z / sqrt(norm(z) ** 2 + 1e-8) for z in (new, old))
    projector = array(s.learner.projector.weight)
    lost = sum(norm(projector @ y - x) ** 2 for y, x in zip(new, old, strict=True))
    return s.own_ce + s.kd + 2 * lost


FORMULAS = {  # of each phase
    "finetune-network": [lambda s: s.own_ce],
    "ewc": [ewc],
    "lwf": [lambda s: s.own_ce + 3 * s.kd],
    "lwf-mc": [lwf_mc],
    "muc": [muc, muc_side],
    "sdc": [lambda s: s.own_ce + 3 * s.kd],
    "pass": [pass_],
    "il2a": [il2a],
    "ssre": [ssre],
    "l2p": [l2p],
    "replay": [lambda s: ce(s.logits, s.y)],
    "icarl": [lambda s: ce(s.logits, s.y) + s.kd],
    "wa": [lambda s: ce(s.logits, s.y) / 3 + 2 / 3 * s.kd],
    "bic": [bic],
    "podnet": [podnet, podnet],
    "coil": [coil],
    "der": [lambda s: expanding(s, [old(s.x) for old in s.learner.network.backbone.frozen])],
    "memo": [memo],
    "foster": [foster, lambda s: kd(s.logits, *boosted(s, 0.97)[1:])],
    "fecam-drift": [fecam_drift],
}


@pytest.mark.parametrize("name", LEARNERS)
def test_the_loss_is_its_formula(fecam, row_of, monkeypatch, name):
    from fecam_cli.training.learners.muc import Muc

    phases, take_step, side_loss = [], Trainer._step, Muc.side_loss

    def note_unlabelled(learner, batch, unlabelled):
        learner._unlabelled = array(unlabelled)
        return side_loss(learner, batch, unlabelled)

    def check_and_step(trainer, objective, batch):
        if trainer.model.task.number == 2:
            phases.extend([trainer] if trainer not in phases else [])
            with torch.no_grad():
                torch.manual_seed(0)
                ours = float(trainer.loss(batch))
                torch.manual_seed(0)
                literal = FORMULAS[name][len(phases) - 1](Step(trainer.model, batch))
            assert ours == pytest.approx(literal, rel=2e-4, abs=1e-4)
        return take_step(trainer, objective, batch)

    monkeypatch.setattr(Muc, "side_loss", note_unlabelled)
    monkeypatch.setattr(Trainer, "_step", check_and_step)
    fecam(f"compare --methods '{row_of(name)}' --memory 12")
    assert len(phases) == len(FORMULAS[name])
