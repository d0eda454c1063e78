"""`undo` and `redo`: moving one step between the two halves of the history."""

from fecam_cli.errors import FecamError, some
from fecam_cli.run.changes import Change
from fecam_cli.run.context import Context
from fecam_cli.run.history import HistoryStep, Stack


def undo(context: Context) -> Change:
    """Take back the last step that changed what was taught."""
    history = context.files.history
    step = history.done.top()
    if step is None:
        raise FecamError(
            f"there is nothing to undo in {context.directory.root}. It can take back `add`, "
            "`remove`, `rename`, `combine`, and a forced command that dropped added photos or a "
            "trained network, but nothing from before a `forget`"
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
    with context.writer.changing(context.files) as change:
        source.move_top_to(target, change)
    with context.reopened() as after:
        classes = after.files.stats.class_names if after.files.stats else []
    return Change(description=step.description, classes=classes)
