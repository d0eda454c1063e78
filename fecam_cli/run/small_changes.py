"""When a run spares its other classes a small change, and when it makes up for that."""

import logging

from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.classifier.small_changes import sparing_other_classes
from fecam_cli.run.context import Context
from fecam_cli.run.files import RunFiles

log = logging.getLogger(__name__)


def with_least_work(files: RunFiles, new: IncrementalClassifier) -> IncrementalClassifier:
    """Return the run's next classifier, which after a small change keeps what it can of the last.

    A run with a data set is always fitted whole, as others must be able to repeat its results.
    """
    if files.stats is None or files.stats.features:
        return new
    return sparing_other_classes(files.require_stats().classifier, new)


def with_all_classes_fitted(context: Context) -> Context:
    """Fit all classes again if small changes have spared some, and return a context on the result.

    A classifier that is handed over thus has no trace of a removed photo.
    """
    if not (context.files.stats and context.files.stats.unsettled):
        return context
    log.info("Fitting all classes again, as the last few photos were fitted only into their own")
    with context.locked() as locked, locked.writer.changing(locked.files):
        stats = locked.files.require_stats()
        locked.writer.write_classifier(locked.files, stats.header, stats.classifier)
    return context.reopened()
