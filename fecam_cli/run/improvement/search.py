"""The order in which `improve` tries networks, and the sharing of its time among them."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fecam_cli.errors import FecamError
from fecam_cli.limits import FEWEST_TO_ADAPT_ON
from fecam_cli.run.improvement.candidates import Candidate, Variations, relative_cost
from fecam_cli.run.improvement.judging import PhotoScores, score
from fecam_cli.run.improvement.trials import Trial, TrialRunner, seconds_per_photo
from fecam_cli.run.photo_defaults import LARGEST_THUMBNAIL
from fecam_cli.settings import Settings
from fecam_cli.store.files import CannotWriteError

log = logging.getLogger(__name__)

EARLY_SHARE = 0.25  # of the time left: the most for one trial that comes before the adapters
OVERHEAD, SLACK = 0.002, 1.15  # seconds to judge a photo, and the factor on any estimate of time
TRAINING_COST = 2.4  # of a photo, in passes through the frozen network
TRAINING_SIZES = (224, 168, 140, 112)  # the largest for which there is time is taken
THUMBNAIL_TRAINING_SIZE, THUMBNAIL_TRIAL_SIZE = 84, 112
# Adapters get this many epochs, or as many as show them so many photos, up to a limit.
EPOCHS, FEWEST_SHOWN, MOST_EPOCHS = 4, 1500, 20
MUCH_SLOWER = 2  # times as long for a photo
NO_TIME = "there is no time for it"


@dataclass(frozen=True)
class Attempt:
    """A trial with its scores, or the reason why a network was not tried."""

    description: str
    trial: Trial | None = None
    scores: PhotoScores | None = None
    reason: str | None = None


@dataclass(kw_only=True)
class Search:
    """Tries candidates in the order of their promise, and keeps the best."""

    runner: TrialRunner
    variations: Variations
    deadline: float  # by `time.monotonic`
    can_adapt: bool
    attempts: dict[str, Attempt] = field(default_factory=dict)  # the run's own network is first
    present: tuple[Trial, PhotoScores] = field(init=False)
    best: tuple[Trial, PhotoScores] = field(init=False)

    def _scores(self, trial: Trial) -> PhotoScores:
        runner = self.runner
        return score(runner.context.files.require_header(), runner.photos, runner.checks, trial)

    def begin(self, present: Trial) -> PhotoScores:
        """Take the run's own network as the one to beat, and return its scores."""
        self.best = self.present = present, self._scores(present)
        self.attempts[present.candidate.key] = Attempt(present.candidate.describe(), *self.best)
        return self.best[1]

    def _seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def _pass_seconds(self, seconds: float) -> float:
        """Return how long a trial takes, if its network takes these `seconds` for a photo."""
        photos = len(self.runner.photos.samples) + len(self.runner.checks)
        return SLACK * photos * (seconds + self.runner.photos.reading_seconds + OVERHEAD)

    def _expected_seconds(self, candidate: Candidate) -> float:
        """Return a network's time for a photo by the last trial that tells of it, or else 0."""
        for attempt in reversed(self.attempts.values()):
            cost = attempt.trial and relative_cost(candidate, attempt.trial.candidate)
            if attempt.trial and cost:
                return cost * attempt.trial.seconds
        return 0.0

    def _run(self, candidate: Candidate, most_seconds: float) -> Trial | None:
        """Return a candidate's trial, unless that would take too long."""
        finished = self.runner.finished(candidate)
        if finished or self._pass_seconds(self._expected_seconds(candidate)) > most_seconds:
            return finished
        encoder = self.runner.encoder(candidate)
        seconds = seconds_per_photo(encoder)
        if self._pass_seconds(seconds) > most_seconds:
            return None
        log.info("Trying %s", candidate.describe())
        return self.runner.run(candidate, encoder, seconds)

    def attempt(self, candidate: Candidate, share: float | None = 1.0) -> None:
        """Try a network within any `share` of the time left, and keep it if it is the best yet."""
        earlier = self.attempts.get(candidate.key)
        if earlier and earlier.reason != NO_TIME:
            return
        try:
            trial = self._run(candidate, share * self._seconds_left() if share else math.inf)
            scores = self._scores(trial) if trial else None
        except CannotWriteError:
            raise
        except FecamError as error:  # such as a size that the network cannot take, or no download
            self.attempts[candidate.key] = Attempt(candidate.describe(), reason=error.cause)
            return
        self.attempts[candidate.key] = Attempt(
            candidate.describe(), trial, scores, None if trial else NO_TIME
        )
        if trial and scores and self._wins(trial, scores):
            self.best = trial, scores

    def _wins(self, trial: Trial, scores: PhotoScores) -> bool:
        """Return whether a trial beats the best one, and is as often right as the run's own.

        One that is much slower than that must earn its cost with more right answers.
        """
        (own, present), (_, best) = self.present, self.best
        if trial.seconds > MUCH_SLOWER * own.seconds:
            return scores.beats(best) and scores.is_surely_more_often_right(present)
        accuracy, to_match = scores.accuracy_beside(present), present.accuracy_beside(scores)
        return scores.beats(best) and (accuracy or 0) >= (to_match or 0)

    def _plan_training(self, base: Candidate) -> Settings | None:
        """Return the size and the epochs of the best training that there is time for."""
        runner, asked = self.runner, self.variations.pinned.only("training")
        photos, seconds = len(runner.training_photos), self._expected_seconds(base)
        if not seconds:  # there was not even time for its trial
            return None
        wanted = asked.epochs or min(max(EPOCHS, math.ceil(FEWEST_SHOWN / photos)), MOST_EPOCHS)
        largest = base.size
        if self.variations.photo_side <= LARGEST_THUMBNAIL:
            largest = min(largest, THUMBNAIL_TRAINING_SIZE)
        trial_seconds = seconds * (self._trial_size(base) / base.size) ** 2
        sizes = [largest, *(size for size in TRAINING_SIZES if size < largest)]
        for size in [base.size] if base.settings.resize else sizes:
            at_size = seconds * (size / base.size) ** 2
            epoch = SLACK * photos * (TRAINING_COST * at_size + runner.photos.reading_seconds)
            epochs = (self._seconds_left() - 1.3 * self._pass_seconds(trial_seconds)) // epoch
            if epochs >= wanted:
                break
        if epochs < (asked.epochs or 1):
            return None
        return Settings(img_size=size, epochs=int(min(epochs, wanted))).over(asked)

    def _trial_size(self, base: Candidate) -> int:
        """Return the input's side at which adapters are tried. They may train at a smaller one."""
        is_fixed = self.variations.pinned.img_size or base.settings.resize
        if is_fixed or self.variations.photo_side > LARGEST_THUMBNAIL:
            return base.size
        return min(base.size, THUMBNAIL_TRIAL_SIZE)

    def adapt(self, base: Candidate) -> None:
        """Train adapters for a network if there is time, and try them."""
        description, runner = f"{base.describe()}, adapted", self.runner
        earlier = self.attempts.get(base.key)
        is_unusable = earlier is not None and earlier.reason not in (None, NO_TIME)
        if not self.can_adapt or is_unusable or description in self.attempts:
            return
        reason = None
        if sum(map(len, runner.photos.classes.values())) < FEWEST_TO_ADAPT_ON:
            reason = f"adapting takes {FEWEST_TO_ADAPT_ON} photos"
        elif not runner.is_spared.any():
            reason = "no class has a photo to spare for testing it"
        else:
            plan = Settings() if runner.begun_training(base) else self._plan_training(base)
            try:
                if plan is not None:
                    adapted = runner.adapted(base, plan).changed(img_size=self._trial_size(base))
                    self.attempt(adapted, share=None)  # the training must not be in vain
                    return
                reason = NO_TIME
            except CannotWriteError:
                raise
            except FecamError as error:  # such as an ONNX file, which cannot be trained
                reason = error.cause
        self.attempts[description] = Attempt(description, reason=reason)

    def _follow(
        self, variations: Sequence[Callable[[Candidate], Candidate]], start: Candidate, share: float
    ) -> None:
        """Try each variation in turn, on the winner so far, or on `start` while there is none."""
        for variation in variations:
            self.attempt(variation(self._winner_or(start)), share)

    def _winner_or(self, start: Candidate) -> Candidate:
        return start if self.best is self.present else self.best[0].candidate

    def run(self, start: Candidate) -> None:
        """Try all that there is time for, from a candidate that has what the user has asked for."""
        variations = self.variations
        self.attempt(start)
        promising = [variations.default_network, variations.default_input, variations.more_layers]
        self._follow(promising, start, EARLY_SHARE)
        base = self._winner_or(start).frozen
        self.adapt(base)
        self._follow([*promising, variations.last_layer, variations.larger_input], start, 1.0)
        larger = variations.larger_network(base)
        self.attempt(larger)
        for other in (self._winner_or(start), larger):
            is_new = other.settings.backbone != base.settings.backbone
            if is_new and not other.adapters and self.attempts[other.key].trial:
                self.adapt(other)
