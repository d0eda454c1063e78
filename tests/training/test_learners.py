"""The loop that takes a learner through its tasks, and what the learners do between them."""

import signal
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional as nnf

from fecam_cli import FeCAM, interrupts
from fecam_cli.settings import LEARNERS
from fecam_cli.training import incremental
from fecam_cli.training.current_task import herd
from fecam_cli.training.incremental import IncrementalTraining
from fecam_cli.training.learners import learner_named
from fecam_cli.training.learners.bic import fit_correction
from fecam_cli.training.learners.coil import transport
from fecam_cli.training.learners.fecam_drift import drift_map
from fecam_cli.training.networks import CosineHead, LinearHead
from fecam_cli.training.trainer import Batch, Trainer

slow = pytest.mark.slow


class Killed(BaseException):
    """The process is gone, and has saved nothing on its way."""


@pytest.fixture
def finished(monkeypatch):
    """Lists each learner that comes to its end."""
    learners, run = [], IncrementalTraining.run

    def run_and_note(training):
        kept = run(training)
        learners.append(training.learner)
        return kept

    monkeypatch.setattr(IncrementalTraining, "run", run_and_note)
    return learners


@slow
@pytest.mark.parametrize("name", LEARNERS)
def test_a_learner_that_is_killed_and_stopped_ends_as_an_unbroken_one(
    fecam, row_of, finished, monkeypatch, name
):
    line = f"compare --methods '{row_of(name)}' --memory 12 --json"
    steps, take_step = count(1), Trainer._step

    def step_or_end(trainer, *arguments):
        number = next(steps)
        if number % 7 == 3:
            raise Killed
        if number % 7 == 5:
            patch.setattr(interrupts, "_received", signal.SIGTERM)
        return take_step(trainer, *arguments)

    monkeypatch.setattr(incremental, "SECONDS_BETWEEN_SAVES", 0)
    ends = 0
    while not finished:
        with monkeypatch.context() as patch, suppress(Killed, interrupts.Interrupted):
            patch.setattr(Trainer, "_step", step_or_end)
            resumed = fecam(line)
        ends += 1
    assert ends > 2
    assert "Resuming" in resumed.err
    assert "warning" not in resumed.err
    assert not list(Path("fecam-run").rglob("compare-*.safetensors"))

    (unbroken,) = fecam(f"{line} --force").json
    assert [step["classes"] for step in unbroken["steps"]] == [2, 4, 6]
    assert resumed.json[0] | {"seconds": 0} == unbroken | {"seconds": 0}
    torch.testing.assert_close(*(each.state_dict() for each in finished), rtol=0, atol=0)


@slow
def test_a_damaged_state_is_named_and_the_row_starts_again(fecam, row_of, monkeypatch):
    line = f"compare --methods '{row_of('lwf')}'"
    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(learner_named("lwf"), "finish", lambda self: self.task.number and kill())
        fecam(line)
    (state,) = Path("fecam-run").rglob("compare-*.safetensors")
    state.write_bytes(state.read_bytes()[:-1] + b"x")
    assert "starting again, as" in fecam(line).err


def kill():
    raise Killed


@slow
def test_a_row_says_what_its_method_keeps(fecam, row_of):
    line = "compare --methods fecam,lwf,replay,der --memory 15"
    fecam_row, lwf, replay, der = fecam(f"{line} --json").json
    backbone, head = fecam_row["parameters"], 6 * 64 + 6
    assert [row["trains_network"] for row in (fecam_row, lwf, der)] == [False, True, True]
    assert [row["exemplars"] for row in (lwf, replay, der)] == [0, 12, 12]
    assert [lwf["parameters"], der["parameters"]] == [backbone + head, 3 * backbone + 6 * 192 + 6]
    assert [lwf["stored_bytes"], replay["stored_bytes"]] == [4 * head, 4 * head + 12 * 8 * 8 * 3]
    assert der["stored_bytes"] > 2 * 4 * backbone
    assert lwf["steps"][0] == replay["steps"][0] == der["steps"][0]  # they share the base
    assert lwf["tasks"] == fecam_row["tasks"]
    for shown in (fecam(line).out, fecam("table").out):
        assert all(word in shown for word in ("frozen", "trained", "Exemplars", "Parameters", "kB"))


@slow
def test_published_schedules_shrink_with_the_base_and_a_row_overrules_them(fecam, row_of):
    rows = fecam("compare --methods 'lwf,pass,lwf(epochs=1,weight=0.5)' --json").json
    keys = ("epochs", "lr", "batch_size", "weight")
    assert [[row["settings"].get(f"method.{key}") for key in keys] for row in rows] == [
        [3, 0.1, 16, 3],
        [2, 0.001, 8, None],
        [1, 0.1, 16, 0.5],
    ]


@slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("'lwf(wieght=2)'", "did you mean 'weight'"),
        ("'lwf(epochs=0)'", "from 1 up"),
        ("'lwf(milestones=(60,120))'", "shares of the schedule"),
        ("'lwf(weight=[1,2])'", "a row for each value"),
        ("icarl --memory 5", "each of the 6 classes"),
        ("l2p", "l2p(backbone="),
        ("'muc(unlabelled=nowhere)'", "does not exist"),
        ("'fecam-drift(gamma1=-1)'", "from 0 up"),
        ("'lwf(memory=12)'", "no setting 'memory'"),
        ("'lwf(milestones=[0.5,0.75])'", "round ones"),
        ("lwf --adapt", "--adapt"),
        ("lwf --gamma1 2", "no effect"),
        ("memo --backbone test_vit", "needs a ResNet"),
    ],
)
def test_a_slip_in_a_row_is_refused_before_any_training(fecam, row_of, flags, message):
    error = fecam(f"compare --methods replay,{flags}", status=2).err
    assert message in error
    assert "Training" not in error


@slow
def test_learners_that_can_take_domains_do(fecam, tmp_path):
    from tests.layouts import write_class_folders

    for seed, domain in enumerate(("day", "night")):
        write_class_folders(tmp_path / "data" / domain, "abc", 10, size=8, seed=seed)
    line = "compare --dataset data --scenario domain --backbone resnet8 --epochs 1 --memory 6"
    assert "choose from" in fecam(f"{line} --methods der", status=2).err
    rows = fecam(f"{line} --methods finetune-network,ewc,lwf,replay,icarl --json").json
    assert {tuple(step["domain"] for step in row["steps"]) for row in rows} == {("day", "night")}
    assert rows[-1]["exemplars"] == 6


@slow
def test_every_learner_copes_with_one_class_of_two_shots_in_a_task(fecam, row_of):
    rows = ",".join(map(row_of, LEARNERS)).replace("epochs=2", "epochs=1")
    flags = "--init-cls 2 --increment 1 --shots 2 --memory 6"
    results = fecam(f"compare --methods '{rows}' {flags} --json").json
    assert [len(result["steps"]) for result in results] == [5] * len(LEARNERS)


@slow
def test_ewc_blends_capped_squares_of_gradients(fecam, row_of, monkeypatch):
    kind, checked = learner_named("ewc"), []
    finish = kind.finish

    def finish_and_check(self):
        before = self.fisher[-self.task.old :] if self.task.number else None
        (batch,) = self.task.batches(self.task.rows, 16)
        with torch.no_grad():
            chances = self.network.train()(batch.images).softmax(dim=1)
        self.network.eval()
        gradient = (chances - nnf.one_hot(batch.labels, self.task.classes)).mean(dim=0)  # of biases
        expected, r = gradient.square().clamp(max=self.cap), self.task.old_share
        if self.task.number:
            expected[: self.task.old] = r * before + (1 - r) * expected[: self.task.old]
        finish(self)
        assert_allclose(self.fisher[-self.task.classes :], expected, rtol=1e-3, atol=1e-9)
        checked.append(r)

    monkeypatch.setattr(kind, "finish", finish_and_check)
    fecam("compare --methods 'ewc(epochs=1,cap=0.01)'")
    assert checked == [0, 1 / 2, 2 / 3]


@slow
def test_sdc_moves_each_old_mean_by_the_shift_of_the_images_near_it(fecam, row_of, monkeypatch):
    kind, checked = learner_named("sdc"), []
    finish = kind.finish

    def finish_and_check(self):
        old_means = self.means.clone() if self.task.number else []
        finish(self)
        for label, mean in enumerate(old_means):
            networks = self.previous, self.network
            old, new = (nnf.normalize(self.task.features(n, self.task.rows)) for n in networks)
            weights = torch.exp(-(old - mean).square().sum(dim=1) / (2 * 0.3**2))
            assert_allclose(
                self.means[label], mean + weights @ (new - old) / weights.sum(), atol=1e-5
            )
            checked.append(label)

    monkeypatch.setattr(kind, "finish", finish_and_check)
    fecam("compare --methods sdc")
    assert len(checked) == 2 + 4


@slow
def test_fecam_drift_is_fecam_while_the_network_stands_still(fecam, row_of, finished, monkeypatch):
    kind = learner_named("fecam-drift")
    monkeypatch.setattr(kind, "phases", lambda self: ())
    fecam("compare --methods fecam-drift --gamma1 7")
    (learner,) = finished
    images = learner.task.images
    features = images.apply(learner.network.features, learner).numpy()
    frozen = FeCAM(gamma1=7).fit(features, images.samples.labels)
    assert_allclose(
        images.apply(learner.scores, learner), frozen.decision_function(features), rtol=2e-3
    )


@slow
def test_weights_are_aligned_and_branches_are_folded_in(fecam, row_of, finished):
    wa, der, ssre = fecam("compare --methods wa,der,ssre --json").json and finished
    for learner in (wa, der):
        lengths = learner.network.head.weight.norm(dim=1)
        assert float(lengths[4:].mean()) == pytest.approx(float(lengths[:4].mean()))
    assert sum(p.numel() for p in ssre.parameters()) == sum(p.numel() for p in wa.parameters())


def test_the_drift_map_finds_an_affine_change_and_leaves_unseen_directions_alone():
    rng = np.random.default_rng(0)
    before, change = rng.normal(size=(500, 5)), rng.normal(size=(5, 5))
    before[:, 4] = 0
    matrix, shift = drift_map(before, before @ change.T + 3, ridge=1e-6)
    assert_allclose(matrix[:, :4], change[:, :4], atol=1e-4)
    assert_allclose(matrix[:, 4], np.eye(5)[4], atol=1e-9)
    assert_allclose(shift, 3, atol=1e-4)


def test_herding_takes_the_row_that_brings_the_mean_nearest():
    features = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
    points, chosen = nnf.normalize(features), []
    for _ in range(8):
        gap = lambda row: (points[[*chosen, row]].mean(0) - points.mean(0)).norm()  # noqa: E731
        chosen.append(min(set(range(30)) - set(chosen), key=gap))
    assert herd(features, 8) == chosen
    assert sorted(herd(features, 99)) == list(range(30))


def test_bic_takes_back_a_bias_toward_the_new_classes():
    torch.manual_seed(0)
    logits = 2 * torch.randn(20_000, 4)
    labels = torch.multinomial(logits.softmax(dim=1), 1)[:, 0]
    logits[:, 2:] = 2 * logits[:, 2:] + 1
    assert fit_correction(logits, labels, old=2) == pytest.approx((0.5, -0.5), abs=0.05)


def test_a_transport_spreads_every_source_evenly_and_favours_near_targets():
    targets = torch.eye(4)[:2]
    plan = transport(torch.eye(4), targets, entropy=0.464)
    assert_allclose(plan.sum(dim=1), 1, rtol=1e-5)
    assert_allclose(plan.sum(dim=0), 2 / 4, rtol=1e-5)
    assert plan.argmax(dim=1).tolist() == [0, 1]


def test_a_mix_is_about_half_of_two_classes_and_is_labelled_by_the_pair():
    from types import SimpleNamespace

    learner, labels = learner_named("il2a")(), torch.arange(12) % 3
    learner.task = SimpleNamespace(old=5, classes=8)
    images = nnf.one_hot(labels).float()[:, :, None, None]  # so a mix shows what it is made of
    mixed = learner.with_mixes(Batch(images, labels + 5))
    pairs = {8: [0, 1], 9: [0, 2], 10: [1, 2]}
    assert set(mixed.labels[12:].tolist()) == set(pairs)
    for image, label in zip(mixed.images[12:], mixed.labels[12:].tolist(), strict=True):
        assert_allclose(image.flatten()[pairs[label]], 0.5, atol=0.1 + 1e-6)


def test_a_linear_head_gives_the_logits_of_the_cosine_head_that_it_imitates():
    cosine, linear = CosineHead(8, 5), LinearHead(8, 5)
    features = 3 * nnf.normalize(torch.randn(20, 8))
    linear.imitate(cosine, feature_length=3)
    torch.testing.assert_close(linear(features), cosine(features))


def test_the_cifar_resnet_has_the_published_size():
    from fecam_cli.features.architectures import build

    assert sum(p.numel() for p in build("resnet32", 32).parameters()) == 463_504
