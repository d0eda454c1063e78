"""`improve` from its first check to the swap, and what it reports."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fecam_cli import machine
from fecam_cli.errors import FecamError, UsageError, counted, some
from fecam_cli.run.context import Context
from fecam_cli.run.images import refuse_idle_columns
from fecam_cli.run.improvement.candidates import Variations
from fecam_cli.run.improvement.finding import COUNTER_EXAMPLES, TaughtPhotos, find_photos
from fecam_cli.run.improvement.preparing import list_checks, new_runner, obstacle
from fecam_cli.run.improvement.readapting import adapt_again, can_adapt_again
from fecam_cli.run.improvement.search import NO_TIME, Attempt, Search
from fecam_cli.run.improvement.swapping import keep_present, swap
from fecam_cli.run.improvement.trials import Trial, TrialRunner
from fecam_cli.run.networks import LoadedEncoders
from fecam_cli.run.photo_defaults import usual_side
from fecam_cli.settings import DEFAULT_MINUTES

log = logging.getLogger(__name__)

FEWEST_TESTED = 10  # below which a network's own photos test it, though they flatter it


@dataclass(frozen=True, kw_only=True)
class Tried:
    """One network that `improve` looked at. Percentages are on the same photos."""

    network: str
    outcome: str  # "chosen", "present", "outdone" by the chosen one, "no better" or "not tried"
    accuracy: float | None = None
    present_accuracy: float | None = None  # of the network that the run had
    photos: int = 0  # that both were tested on
    milliseconds: float | None = None  # that it takes for one photo, on this machine
    reason: str | None = None  # why it was not tried


@dataclass(frozen=True, kw_only=True)
class Improvement:
    """What `improve` found. These fields are the keys of its JSON. It is false if none was made."""

    before: float | None  # the accuracy in percent
    after: float | None  # on the same photos
    tried: list[Tried]  # the run's own network first
    network: str  # that the run has now
    description: str | None  # of the change
    judged_on: str | None  # the folder of `--check`, or None for held-out photos
    missing: list[str]  # the photos that were not found, as far as their paths are known
    out_of_time: bool = False  # more could be tried

    def __bool__(self) -> bool:
        return self.description is not None


def _check_enough_are_found(context: Context, photos: TaughtPhotos, can_undo: bool) -> None:
    """Refuse to learn again if a class would be lost or crippled, and else name what is gone."""
    if not photos.missing:
        return
    cause = photos.describe_missing()
    remedy = "name the folders that have them now, as in `fecam improve FOLDER`"
    if empty := [name for name, rows in photos.classes.items() if not len(rows)]:
        raise FecamError(
            f"{cause}. That leaves none of {some(empty)}, so nothing was changed",
            f"{remedy}, or give up those classes with `fecam forget`",
        )
    found = photos.classes | {COUNTER_EXAMPLES: photos.counter_examples}
    halved = [name for name, gone in photos.missing.items() if len(gone) > len(found[name])]
    if (halved or not can_undo) and not context.force:
        raise FecamError(
            f"{cause}. Nothing was changed", f"{remedy}, or add --force to go on without them"
        )
    log.warning("%s. A new network will be without them", cause)


def _testable(runner: TrialRunner) -> Trial:
    """Return the run's own trial, with all its photos to test on if it has too few others."""
    present, trained_on = runner.present, runner.present.trained_on
    if len(runner.checks) or not trained_on.any() or (~trained_on).sum() >= FEWEST_TESTED:
        return present
    log.warning(
        "the run's network may have been adapted on all its photos, which flatters it: for a fair "
        "test, give other photos with --check"
    )
    return replace(present, trained_on=np.zeros_like(trained_on))


def _row(attempt: Attempt, present: Attempt, chosen: Trial) -> Tried:
    if not (attempt.trial and attempt.scores and present.scores):
        return Tried(network=attempt.description, outcome="not tried", reason=attempt.reason)
    outcome = "no better"
    if attempt.scores.beats(present.scores) and chosen is not present.trial:
        outcome = "outdone"
    if attempt.trial is chosen:
        outcome = "chosen"
    return Tried(
        network=attempt.description,
        outcome="present" if attempt is present else outcome,
        accuracy=attempt.scores.accuracy_beside(present.scores),
        present_accuracy=present.scores.accuracy_beside(attempt.scores),
        photos=int((attempt.scores.is_tested & present.scores.is_tested).sum()),
        milliseconds=1000 * attempt.trial.seconds,
    )


def improve(
    context: Context,
    encoders: LoadedEncoders,
    folders: Sequence[Path],
    check: Path | None,
    minutes: float | None,
) -> Improvement:
    """Try other networks on the run's photos, and swap in the best if it beats the run's own."""
    minutes = DEFAULT_MINUTES if minutes is None else minutes
    if not 0 < minutes < math.inf:
        raise UsageError(f"--minutes must be a number above 0, not {minutes!r}")
    if machine.world_size() > 1:
        raise UsageError("`fecam improve` runs as one process", "start it without torchrun")
    deadline, files = time.monotonic() + 60 * minutes, context.files
    refuse_idle_columns(context.own_flags, [*folders, *filter(None, [check])])
    if error := obstacle(context):
        raise error
    listed, photos = list_checks(context, check), find_photos(context, folders)
    must_adapt_again = files.network_remembers and can_adapt_again(context)
    _check_enough_are_found(context, photos, can_undo=not must_adapt_again)
    if must_adapt_again:
        return Improvement(
            before=None,
            after=None,
            tried=[],
            network=adapt_again(context, encoders, photos).describe(),
            description="the making of the network without what was forgotten",
            judged_on=None,
            missing=photos.missing_paths,
        )
    if len(photos.classes) < 2:
        raise FecamError("one class has nothing to be told apart from", "first `fecam add` another")

    log.info(
        "Trying other networks on %s, for up to %g minutes",
        counted(len(photos.samples), "photo"),
        minutes,
    )
    runner = new_runner(context, encoders, photos, listed)
    present = runner.present
    variations = Variations(context.asked.only("network", "training"), usual_side(photos.samples))
    is_overwritable = files.backbone is None or files.backbone.is_of_photos
    can_adapt = is_overwritable and context.asked.adapt is not False
    search = Search(runner=runner, variations=variations, deadline=deadline, can_adapt=can_adapt)
    if search.begin(_testable(runner)).is_tested.sum() < 2:
        raise FecamError(
            "the classes have no photos to spare for testing",
            "add more to each, or give other photos with --check",
        )
    is_other_network = context.flags.backbone not in (None, present.candidate.settings.backbone)
    search.run(variations.as_asked(present.candidate, is_other_network))

    attempts, (winner, _) = list(search.attempts.values()), search.best
    tried = [_row(each, attempts[0], winner) for each in attempts]
    chosen = next((each for each in tried if each.outcome == "chosen"), tried[0])
    if chosen is tried[0]:
        description = None
        keep_present(runner)
    else:
        description = f"the change of the network to {chosen.network}"
        swap(runner, winner, description)
    return Improvement(
        before=chosen.present_accuracy,
        after=chosen.accuracy,
        tried=tried,
        network=chosen.network,
        description=description,
        judged_on=str(check) if check else None,
        missing=photos.missing_paths,
        out_of_time=any(each.reason == NO_TIME for each in attempts),
    )
