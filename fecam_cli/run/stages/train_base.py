"""The stage `train-base`: from the base task's images to `backbone.safetensors`."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from fecam_cli.command_settings import LAYERS_IN_TRAINING
from fecam_cli.data import leaks
from fecam_cli.data.dataset import Dataset
from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError, UsageError, some
from fecam_cli.features.choice import choose_backbone
from fecam_cli.features.graphs import is_bundled
from fecam_cli.records import Task, digest
from fecam_cli.run.context import Context
from fecam_cli.run.files import RunFiles
from fecam_cli.run.protocol import split_into_tasks
from fecam_cli.run.stages.datasets import check_dataset, dataset_at_hand, fetch_dataset
from fecam_cli.run.stages.state import Condition, State, judged
from fecam_cli.run.writer import Undoable
from fecam_cli.settings import Settings, differences
from fecam_cli.store.checkpoint import CheckpointHeader, Tensors, encode_checkpoint, read_checkpoint
from fecam_cli.store.files import DamagedFileError, locate, write_file

log = logging.getLogger(__name__)

_NO_EPOCHS = "--epochs is 0, so there is nothing to train"


@dataclass(frozen=True)
class BaseTask:
    """What a backbone is trained on."""

    dataset: Dataset
    task: Task
    samples: str  # digest of its training samples
    settings: Settings  # of the data and the tasks, with their defaults filled in


def _base_task_of_dataset(context: Context, dataset: Dataset) -> BaseTask:
    settings, train = context.config.training.values, dataset.train
    tasks, used = split_into_tasks(context.config, train, settings)
    task = Task(classes=list(train.by_class)) if settings.upper_bound else tasks[0]
    task = task.without(context.files.excluded_among(train.class_names))
    if len(task.classes) < (1 if settings.adapt else 2):
        raise FecamError(
            "training needs at least 2 base classes",
            "raise --init-cls, or skip train-base and extract with a pretrained --backbone",
        )
    samples = leaks.task_digest(dataset.name, train, task)
    return BaseTask(dataset, task, samples, dataset.settings.over(used))


def is_trained_on(context: Context, header: CheckpointHeader, dataset: Dataset) -> bool:
    """Return whether a checkpoint was trained on just the images that the base task has now."""
    return _base_task_of_dataset(context, dataset).samples == header.samples


def _base_task_of_photos(context: Context, photos: Samples) -> BaseTask:
    no_photos = photos.take(np.empty(0, int))
    dataset = Dataset(name="photos", settings=Settings(), train=photos, test=no_photos)
    samples = digest(photos.class_names, photos.ids_of(), photos.labels.tolist())
    seed = Settings(seed=context.config.training.values.seed_or_default)
    return BaseTask(dataset, Task(classes=photos.class_names), samples, seed)


def _setting_changes(header: CheckpointHeader, settings: Settings) -> list[str]:
    """Return, in words, the settings that differ from a checkpoint's and would change it."""
    recorded = header.settings | header.given | {"draft": bool(header.preprocessing.draft)}
    return differences(recorded, settings.without("increment", "shots", "amp", "layers").given())


def _starts_from_other_weights(context: Context, header: CheckpointHeader) -> bool:
    """Return whether the file that is named to start from has changed since the training."""
    asked, output = context.asked, context.directory.backbone
    if not (header.base and header.base.file and asked.checkpoint):
        return False
    is_output = Path(asked.checkpoint).resolve() == output.resolve()  # which the training replaced
    return not is_output and choose_backbone(asked, output).has_other_weights(header.base)


def _changes(context: Context, header: CheckpointHeader) -> list[str]:
    """Return why a checkpoint is not the one that is asked for, if it is not."""
    settings = context.config.training.values
    changes = _setting_changes(header, settings)
    if not changes and _starts_from_other_weights(context, header):
        return [f"the weights in {context.asked.checkpoint} have changed"]
    # Hours of training are not made stale by a few more images, and outlive their deletion.
    # `extract` leaves out any image that has gone from the training split to the test split.
    if not (changes or context.files.training):
        return []
    dataset = dataset_at_hand(context, settings)
    if dataset is None:
        return changes
    if not is_trained_on(context, header, dataset):
        return changes or ["the base task's images have changed"]
    # The samples are the same, so the data set has only moved or is named in another way.
    return _setting_changes(header, settings.only("network", "training", "batch_size", "seed"))


def classes_lost_by_retraining(files: RunFiles) -> list[str]:
    """Return the added classes whose features only the run's own backbone can match."""
    network = files.stats.source.network if files.stats else None
    if network is None or network.trained_on is None:
        return []
    recorded_file = locate(files.directory.root, Path(str(network.file)))
    has_another_copy = recorded_file.exists() or is_bundled(network, files.directory.root)
    needs_no_own_backbone = has_another_copy and not files.directory.backbone.exists()
    return [] if needs_no_own_backbone else files.added_classes


def _loss(files: RunFiles, changes: list[str]) -> str | None:
    """Return, in words, what a new training would replace that cannot be made again."""
    losses = []
    if files.backbone:
        losses.append("the trained backbone")
    if classes := classes_lost_by_retraining(files):
        losses.append(f"the network of the images added to {some(classes)}")
    if files.training and changes:
        losses.append("the unfinished training")
    return ", and ".join(losses) or None


def _from_headers(files: RunFiles) -> State:
    """Return the state of a checkpoint as far as it does not depend on the settings."""
    directory, summary = files.directory, None
    condition: Condition = "missing"
    if files.training:
        epochs = files.training.settings["epochs"]
        condition, summary = "unfinished", f"{files.training.epochs} of {epochs} epochs are done"
    elif files.backbone:
        condition, summary = "current", files.backbone.describe()
    return State(
        output=directory.backbone,
        command="fecam train-base",
        summary=summary,
        condition=condition,
        damage=files.damage.get(directory.training) or files.damage.get(directory.backbone),
    )


def state(context: Context) -> State:
    """Return the state of the trained backbone."""
    return judged(_from_headers(context.files), partial(_judge, context))


def _judge(context: Context, state: State) -> State:
    files, settings = context.files, context.config.training.values
    header = files.training or files.backbone
    changes = _changes(context, header) if header else []
    state = replace(state, reasons=changes, needs_force=bool(changes), loss=_loss(files, changes))
    if changes:
        state = replace(state, condition="stale")
    if state.condition in ("missing", "stale") and not context.config.trains:
        state = replace(state, condition="unused")

    if context.asked.epochs == 0:
        return replace(state, condition="unused", obstacle=UsageError(_NO_EPOCHS, "raise it"))
    if header and header.adapts and not settings.dataset:  # `add` made it, from photos
        if files.training and files.stats:
            cause = "the run's classes do not fit new adapters"
            obstacle = UsageError(cause, "choose another --run-dir")
            return replace(state, condition="unused", obstacle=obstacle)
        if state.condition != "current" or context.rebuild:
            obstacle = UsageError("only `add` knows the photos", "run the same `add --adapt` again")
            return replace(state, obstacle=obstacle)
    if state.loss and not (header or state.damage or context.force):
        raise FecamError(
            f"{state.output} is missing, and is {state.loss}",
            "restore it from a copy. With --force another is trained, which they may not fit",
        )
    # A new checkpoint hands `--layers` on to the first extraction, and to no later one.
    settled = files.last_extraction or (header if state.condition != "stale" else None)
    if settled and differences(settled.settings, context.own_flags.given("layers")):
        LAYERS_IN_TRAINING.refuse(context.own_flags)
    if state.condition in ("unfinished", "missing") or state.damage or context.rebuild:
        check_dataset(context, settings)
        if dataset := dataset_at_hand(context, settings):
            _base_task_of_dataset(context, dataset)  # raises what is wrong with the tasks
    return state


def build(context: Context, state: State) -> CheckpointHeader | None:
    """Train the backbone, or resume that. Returns its header, in torchrun's first process."""
    training = context.config.training
    base = _base_task_of_dataset(context, fetch_dataset(context, training))
    header = _train(context, base, training.chosen, resume=not state.reasons)
    if header:
        log.info("Wrote %s", context.directory.backbone)
    return header


def adapt_on_photos(context: Context, photos: Samples) -> None:
    """Train adapters on the photos of a run's first `add`, unless that is done already."""
    files, base = context.files, _base_task_of_photos(context, photos)
    state, chosen = _from_headers(files), context.config.training.chosen.without("dataset")
    if chosen.epochs == 0:
        raise UsageError(_NO_EPOCHS, "raise it, or leave out --adapt")
    if state.damage and not context.force:
        raise state.damage
    header = files.training or files.backbone
    changes = _setting_changes(header, chosen) if header else []
    if header and not changes and header.samples != base.samples:
        changes = ["it is of other photos"]
    if changes and not context.force:
        raise FecamError(
            f"the run has a trained network already ({'; '.join(changes)})",
            "leave out --adapt to use it as it is, choose another --run-dir, "
            "or add --force to give it up",
        )
    if context.force or state.condition != "current":
        _train(context, base, chosen, resume=not (changes or state.damage))


def _unfinished_training(context: Context) -> tuple[CheckpointHeader, Tensors] | None:
    """Return the saved state of an unfinished training. `--force` passes over a damaged one."""
    if context.files.training is None:
        return None
    try:
        return read_checkpoint(context.directory.training)
    except DamagedFileError:
        if context.force:
            return None
        raise


def _train(
    context: Context, base: BaseTask, chosen: Settings, resume: bool
) -> CheckpointHeader | None:
    """Run a training to its end, and write the checkpoint in the first of torchrun's processes."""
    files, directory = context.files, context.directory
    settings = base.settings.over(chosen).over(context.asked.only("machine"))
    if context.flags.shots is None:  # only a flag is handed on: fecam.toml speaks for itself
        settings = replace(settings, shots=None)
    begun = _unfinished_training(context) if resume else None

    from fecam_cli.training.job import TrainingJob  # torch takes seconds to import

    def save_progress(header: CheckpointHeader, tensors: Tensors) -> None:
        write_file(directory.training, encode_checkpoint(header, tensors))

    finished = TrainingJob(
        dataset=base.dataset,
        task=base.task,
        samples=base.samples,
        given=chosen,
        settings=settings,
        output=directory.backbone,
        begun=begun,
        keep=save_progress,
    ).run()
    if finished is None:
        return None
    header, tensors = finished
    if not header.left_frozen:
        header = replace(header, images=leaks.record_of_images(base.dataset.train, base.task))
    undoable = None
    if directory.backbone.exists():
        replaced = [directory.backbone, *files.own_store_files]
        undoable = Undoable("the retraining of the backbone", also_restores=replaced)
    with context.writer.changing(files, undoable) as change:
        change.stage(directory.backbone).write_bytes(encode_checkpoint(header, tensors))
        change.remove(directory.training)
    return header
