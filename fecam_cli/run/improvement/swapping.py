"""The end of `improve`: the winner's files take the place of the run's, in one transaction."""

from dataclasses import replace

import numpy as np

from fecam_cli.features.loading import require_network, stem_setting
from fecam_cli.records import TRAINED
from fecam_cli.run.files import RunFiles
from fecam_cli.run.improvement.judging import relearned
from fecam_cli.run.improvement.trials import Trial, TrialRunner
from fecam_cli.run.writer import Undoable
from fecam_cli.settings import Settings
from fecam_cli.store.checkpoint import CheckpointHeader, Tensors, encode_checkpoint, read_checkpoint


def _checkpoint_of(trial: Trial, files: RunFiles) -> tuple[CheckpointHeader, Tensors] | None:
    """Return a trial's adapters, with a header that has the size at which they are to be used."""
    if trial.candidate.adapters is None:
        return None
    header, tensors = read_checkpoint(trial.candidate.adapters)
    size = {"img_size": trial.candidate.size}
    header = replace(
        header,
        given=header.given | size,
        settings=header.settings | size,
        preprocessing=trial.network.preprocessing,
    )
    base_classes = header.base.trained_on if header.base else None
    return header.hiding(files.forgotten_among(base_classes)), tensors


def swap(runner: TrialRunner, trial: Trial, description: str | None) -> None:
    """Make a trial's network and classifier the run's, as a step for `undo`.

    With no description it is no step, and the history goes, since that has the old network.
    """
    context = runner.context
    files, directory, network = context.files, context.directory, trial.network
    old, checkpoint = files.require_header(), _checkpoint_of(trial, files)
    settings = trial.candidate.settings.over(stem_setting(network))
    settings = settings.over(Settings(backbone=network.name, int8=network.is_int8 or None))
    if checkpoint:
        settings = replace(settings, backbone=TRAINED)
        network = replace(
            network,
            file=str(directory.backbone.resolve()),
            trained_on=checkpoint[0].trained_on,
            training=checkpoint[0].settings,
        )
    keeps_weights = network.weights == require_network(old.source.network).weights
    is_relabelled = np.isin(runner.photos.fingerprints, np.array(old.relabelled, np.uint64))
    source = replace(old.source, network=network)
    header = replace(
        old,
        settings=settings.given(),
        source=source.hiding(files.forgotten_among(network.trained_on)),
        approximate=[],
        relabelled=trial.index.fingerprints[is_relabelled].tolist(),
        network_remembers=files.network_remembers and keeps_weights,
    )
    header, classifier = relearned(header, runner.photos, trial)
    if keeps_weights:  # which may have been trained on photos that have gone since
        classifier = classifier.with_trained_images(files.require_stats().classifier.trained_images)

    undoable = Undoable(description, [directory.backbone]) if description else None
    with context.writer.changing(files, undoable) as change:
        context.writer.write_classifier(files, header, classifier, index=trial.index)
        if checkpoint:
            change.stage(directory.backbone).write_bytes(encode_checkpoint(*checkpoint))
        elif files.backbone and files.backbone.is_of_photos:
            change.remove(directory.backbone)
        if not undoable:
            change.remove(directory.history)
        change.remove(directory.trials)


def keep_present(runner: TrialRunner) -> None:
    """Clear the trials away. If the index lacked photos or their paths, bring it up to date."""
    context = runner.context
    files = context.files
    stats, known = files.require_stats(), files.index
    present = runner.present
    index = known.joined(present.index)
    classifier = stats.classifier.with_trained_images(
        present.index.fingerprints[present.trained_on]
    )
    is_news = index.last_seen() != known.last_seen()
    with context.writer.changing(files) as change:
        if is_news and stats.header.keeps_index:
            context.writer.write_classifier(files, stats.header, classifier, index=index)
        change.remove(context.directory.trials)
