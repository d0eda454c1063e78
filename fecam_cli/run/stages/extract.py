"""The stage `extract`: from a data set's images, or from a file of features, to the store."""

import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fecam_cli.command_settings import TASKS_ON_A_CURRENT_STORE
from fecam_cli.data import leaks
from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError, UsageError, counted, some
from fecam_cli.run.config import FeatureSource
from fecam_cli.run.context import Context
from fecam_cli.run.files import RunFiles
from fecam_cli.run.networks import check_weights_exist, chosen_backbone, network_changes
from fecam_cli.run.stages import making_features
from fecam_cli.run.stages.datasets import check_dataset, dataset_at_hand, fetch_dataset
from fecam_cli.run.stages.state import State, command_line, judged
from fecam_cli.settings import COLUMNS, Settings, differences
from fecam_cli.store.features import FeaturesHeader, FeatureStore
from fecam_cli.store.files import locate

_NEW_WEIGHTS = "the backbone's weights have changed"


def _is_imported(context: Context) -> bool:
    """Return whether the features come from a file. A forced `extract` takes a named data set."""
    to_extract = context.rebuild and context.asked.dataset
    return context.config.feature_source is FeatureSource.IMPORT and not to_extract


def _imported_files(context: Context) -> list[Path]:
    """Return the files that the features were imported from, if they are all still there."""
    last = context.files.last_extraction
    if last is None or not _is_imported(context):
        return []
    names = [last.source.file or last.source.dataset, *last.source.other_files]
    paths = [locate(context.directory.root, Path(name)) for name in names]
    return paths if all(path.is_file() for path in paths) else []


def is_borrowed(context: Context) -> bool:
    """Return whether the store is another run's. Only `extract --features` may replace that."""
    files = context.files
    if _is_imported(context):
        return files.shares_store and files.has_store_files
    return context.config.feature_source is FeatureSource.OTHER_RUN


def _has_same_images(context: Context, header: FeaturesHeader) -> bool:
    dataset = dataset_at_hand(context, context.config.extraction.values)
    return dataset is not None and dataset.digest == header.source.samples


def _has_other_weights(context: Context, header: FeaturesHeader) -> bool:
    network = header.source.network
    return network is not None and chosen_backbone(context).has_other_weights(network)


def _network_changes(context: Context, header: FeaturesHeader, asked: Settings) -> list[str]:
    """Return, in words, how the network that is asked for differs from a store's."""
    network, choice = header.source.network, chosen_backbone(context)
    if network is None:
        return [f"it was imported from {header.source.dataset}"]
    changes = network_changes(header.settings, network, asked, choice)
    is_own_backbone = choice.file == context.directory.backbone  # retraining it is no setting
    if not (changes or is_own_backbone) and choice.has_other_weights(network):
        return [f"the weights are now those in {choice.file or choice.folder}"]
    return changes


def setting_changes(context: Context, header: FeaturesHeader) -> list[str]:
    """Return, in words, the settings in which a store differs from the one that is asked for."""
    settings = context.config.extraction.values
    asked = settings.only("data", "amp") if "dataset" in header.settings else Settings()
    naming = ("dataset", *COLUMNS)
    if differences(header.settings, asked.given(*naming)) and _has_same_images(context, header):
        asked = asked.without(*naming)  # the data has moved, or is named in another way
    if "split_seed" not in header.settings:  # the data brings its own split
        asked = asked.without("split_seed", "test_fraction")
    return differences(header.settings, asked.given()) + _network_changes(context, header, settings)


def _input_changes(context: Context, header: FeaturesHeader) -> list[str]:
    """Return, in words, what has happened to the weights or the images of a store."""
    files, dataset = context.files, dataset_at_hand(context, context.config.extraction.values)
    if _has_other_weights(context, header):
        return [_NEW_WEIGHTS]
    if dataset is None:
        return []
    excluded = files.excluded_among(dataset.train.class_names)
    if dataset.digest == header.source.samples:
        lacking = set(dataset.train.class_names).difference(excluded, header.class_names)
        if lacking and files.owns_store:  # as after taking back a renaming
            return [f"it lacks {some(sorted(lacking))}, which the run no longer leaves out"]
        same_validation = header.val_samples in (None, dataset.val_digest)
        return [] if same_validation else ["the validation images have changed"]
    if files.store is None or files.extraction_job:
        return ["the images have changed"]
    train, test = (dataset.splits[name].without(excluded)[0] for name in ("train", "test"))
    return [f"the images have changed ({_count_changes(files.store, train, test)})"]


def _count_changes(store: FeatureStore, train: Samples, test: Samples) -> str:
    """Return, in words, how many images were added, removed and changed since a store was made."""

    def signatures(*splits: Samples) -> dict[tuple[int, str], int]:
        found: dict[tuple[int, str], int] = {}
        for index, split in enumerate(splits):
            values = np.asarray(split.file_signatures).tolist()
            found |= {(index, id_): each for id_, each in zip(split.ids_of(), values, strict=True)}
        return found

    before, after = signatures(store.train.samples, store.test.samples), signatures(train, test)
    old_ids = {id_ for _, id_ in before} | {each.id for each in store.header.skipped}
    new_ids = {id_ for _, id_ in after}
    left_out = store.header.test_copies + store.header.test_trained  # whose ids are not kept
    counts = {
        "added": max(0, len(new_ids - old_ids) - left_out),
        "removed": len(old_ids - new_ids),
        "changed": sum(after.get(key, signature) != signature for key, signature in before.items()),
    }
    words = [f"{count:,} {what}" for what, count in counts.items() if count]
    return ", ".join(words) or "in their labels, their split or a file that is left out"


def _summary(files: RunFiles) -> str | None:
    if files.extraction_job:
        return files.extraction_job.header.source.describe()
    if files.store is None:
        return None
    header = files.store.header
    parts = [header.source.describe(), header.describe()]
    if header.skipped:
        parts.append(f"{counted(len(header.skipped), 'broken image')} skipped")
    return "; ".join(parts)


def state(context: Context, keep_borrowed: bool = False) -> State:
    """Return the state of the feature store.

    With `keep_borrowed`, another run's store is only read, even if the settings name it.
    """
    files, imported = context.files, _imported_files(context)
    words = shlex.join(["import", *map(str, imported)]) if imported else "extract"
    start = State(
        output=files.store_folder,
        command=command_line(words, context.flags.only("features")),
        summary=_summary(files),
        damage=files.damage.get(files.store_folder),
    )
    if context.config.feature_source is FeatureSource.NONE:
        obstacle = FecamError(
            f"the classifier in {context.directory.root} was taught with `fecam add`, and this "
            "command works on a data set with training and test images",
            "check the classifier with `fecam evaluate FOLDER`, or give --dataset to `fecam run` "
            "in another --run-dir",
        )
        return replace(start, condition="unused", obstacle=obstacle)
    is_read_only = is_borrowed(context) and (keep_borrowed or not context.asked.features)
    if is_read_only or _is_imported(context):
        return judged(start, partial(_judge_given_store, context, is_read_only))
    return judged(start, partial(_judge_own_store, context))


def _judge_given_store(context: Context, is_read_only: bool, state: State) -> State:
    """Judge a store that this run does not make from images: an imported or a borrowed one."""
    files = context.files
    if files.store and not context.rebuild:
        if _is_imported(context):
            return replace(state, condition="current", reasons=["it was imported"])
        if changes := setting_changes(context, files.store.header):
            raise FecamError(
                f"the store {state.output} was made with other settings ({'; '.join(changes)})",
                "leave those settings out, or leave out --features",
            )
        changes = _input_changes(context, files.store.header)
        reasons = [f"it is shared, so it stays though {change}" for change in changes]
        return replace(state, condition="current", reasons=reasons)
    if is_read_only and files.store:
        raise UsageError(f"{state.output} is shared", "to replace it, name it with --features")
    if is_read_only or not _imported_files(context):
        raise state.damage or FecamError(
            files.missing_store().cause,
            "check the path, or make them again from their images or file",
        )
    return replace(state, condition="current" if files.store else "missing")


def _judge_own_store(context: Context, state: State) -> State:
    """Judge a store that is made from images, and raise what would keep it from being made."""
    state = _compare_with_last_extraction(context, state)
    settings, choice = context.config.extraction.values, chosen_backbone(context)
    dataset, last = dataset_at_hand(context, settings), context.files.last_extraction
    has_work = state.condition != "current" or context.rebuild
    if has_work:
        check_weights_exist(context, choice)
    elif last:
        tasks = context.own_flags.given("protocol")
        others = {name: value for name, value in tasks.items() if value != last.settings.get(name)}
        TASKS_ON_A_CURRENT_STORE.refuse(Settings(**others))
    if has_work or dataset:
        check_dataset(context, settings)
    if has_work and dataset:
        making_features.excluded_classes(context.files, dataset.train.class_names)  # may raise
    if choice.checkpoint and dataset:
        trained = Settings.recorded(choice.checkpoint.settings)
        classes = dataset.train.class_names
        leaks.check_split(choice.checkpoint.trained_on, trained, dataset.settings, classes)
    return _with_loss_of_added_classes(context, state)


def _compare_with_last_extraction(context: Context, state: State) -> State:
    """Fill in whether the store is missing, stale, unfinished or current."""
    files, last, job = context.files, context.files.last_extraction, context.files.extraction_job
    if last is None or not (files.has_store_files or job):
        return state
    if changes := setting_changes(context, last):
        return replace(state, condition="stale", reasons=changes, needs_force=True)
    if not (files.store or job):
        return state
    if changes := _input_changes(context, last):
        if job and job.shards > 1:  # other shards may be at work on it
            changes = [f"{changes[0]} since its first shards were extracted"]
            return replace(state, condition="stale", reasons=changes, needs_force=True)
        return replace(state, condition="stale", reasons=changes)
    if job:
        reasons = [files.parts.describe_missing(job)]
        if files.store:
            reasons.append(f"deleting {files.parts.folder} keeps the earlier features")
        shards = files.parts.missing_shards(job)
        command = f"{state.command} --shard {shards[0]}" if shards else state.command
        return replace(state, condition="unfinished", reasons=reasons, command=command)
    settings = context.config.extraction.values
    if dataset_at_hand(context, settings) is not None:
        return replace(state, condition="current", reasons=[])
    reason = "its images are no longer there"
    if settings.dataset and Path(settings.dataset).exists():
        reason += " or cannot be listed: `fecam inspect` says why"
    return replace(state, condition="current", reasons=[reason])


def _with_loss_of_added_classes(context: Context, state: State) -> State:
    """Fill in the loss, if the new features could not join the classes that `add` has taught."""
    files, theirs = context.files, context.files.extraction_of_classifier
    if theirs is None or not files.added_classes:
        return state
    changes = _network_changes(context, theirs, context.config.extraction.values.without("draft"))
    if not changes and _has_other_weights(context, theirs):
        changes = [_NEW_WEIGHTS]
    if not changes:
        return state
    state = replace(state, loss=f"the features that go with the added {some(files.added_classes)}")
    if state.condition in ("missing", "stale"):
        return replace(state, reasons=state.reasons or changes, needs_force=True)
    return state


def build(context: Context, start: State) -> bool:
    """Make the store, or this process's shard of it. Returns whether it finished the store."""
    if imported := _imported_files(context):
        making_features.import_features(context, imported)
        return True
    dataset = fetch_dataset(context, context.config.extraction)
    return making_features.extract_features(context, dataset, start, state)
