"""`undo` and `redo`: moving one step between the two halves of the history."""

import logging
from collections import Counter

from fecam_cli.errors import FecamError, some
from fecam_cli.run.changes import Change
from fecam_cli.run.context import Context
from fecam_cli.run.history import HistoryStep, Stack
from fecam_cli.store.stats import StatsHeader

log = logging.getLogger(__name__)


def undo(context: Context) -> Change:
    """Take back the last step that changed what was taught."""
    history = context.files.history
    step = history.done.top()
    if step is None:
        raise FecamError(
            f"there is nothing to undo in {context.directory.root}. It can take back `add`, "
            "`improve`, `relabel`, `remove`, `rename`, `combine`, and a forced command that "
            "dropped added photos or a trained network, but nothing from before a `forget`"
        )
    return _swap(context, step, history.done, history.undone)


def redo(context: Context) -> Change:
    """Make again the step that `undo` took back last."""
    history = context.files.history
    step = history.undone.top()
    if step is None:
        raise FecamError(
            f"there is nothing to redo in {context.directory.root}. It brings back what `undo` "
            "took back, until the classes are changed in another way"
        )
    return _swap(context, step, history.undone, history.done)


def _swap(context: Context, step: HistoryStep, source: Stack, target: Stack) -> Change:
    """Put back the files of `step`, which is the newest in `source`."""
    added = context.files.stats.added if context.files.stats else {}
    taught_since = [name for name, mark in added.items() if mark not in step.marks]
    if taught_since and not context.force:
        raise FecamError(
            f"another program has taught {some(taught_since)} since {step.description}, and that "
            "would go too",
            "add --force to give it up",
        )
    before, counts_before = context.files.stats, context.files.image_counts()
    with context.writer.changing(context.files) as change:
        source.move_top_to(target, change)
    with context.reopened() as now:
        after, gained = now.files.stats, Counter(now.files.image_counts())
    gained.subtract(counts_before)
    _warn_of_another_fit(before, after)
    return Change(
        description=step.description,
        classes=after.class_names if after else [],
        gained={name: count for name, count in gained.items() if count},
    )


def _warn_of_another_fit(before: StatsHeader | None, after: StatsHeader | None) -> None:
    """Warn if the swap changed more than what was taught. A plain `fit` is no step of its own."""

    def how_fitted(header: StatsHeader) -> object:
        return header.formula, header.features, len(header.pending)

    if before and after and before.source.network != after.source.network and not after.features:
        return  # the step was `improve`, which fits the classifier to its network
    if before and after and how_fitted(before) != how_fitted(after):
        log.warning(
            "the classifier is also fitted as it was at that time: it had %s, and now has %s",
            before.describe(),
            after.describe(),
        )
    elif before and after is None and before.features:
        log.warning("the classes that were fitted from %s go too", before.source.dataset)
