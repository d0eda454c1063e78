"""The order in which `improve` tries networks, and the sharing of its time among them."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fecam_cli.errors import FecamError
from fecam_cli.limits import FEWEST_TO_ADAPT_ON
from fecam_cli.run.improvement.judging import Marks, mark
from fecam_cli.run.improvement.recipes import Ideas, Recipe, relative_cost
from fecam_cli.run.improvement.workshop import Trial, Workshop, seconds_per_photo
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
NO_TIME = "there is no time for it"


@dataclass(frozen=True)
class Attempt:
    """A trial with its marks, or the reason why a network was not tried."""

    description: str
    trial: Trial | None = None
    marks: Marks | None = None
    reason: str | None = None


@dataclass(kw_only=True)
class Search:
    workshop: Workshop
    ideas: Ideas
    deadline: float  # by `time.monotonic`
    can_adapt: bool
    attempts: dict[str, Attempt] = field(default_factory=dict)  # the run's own network is first
    best: tuple[Trial, Marks] = field(init=False)

    def _marks(self, trial: Trial) -> Marks:
        shop = self.workshop
        return mark(shop.context.files.require_header(), shop.photos, shop.checks, trial)

    def begin(self, present: Trial) -> Marks:
        """Take the run's own network as the one to beat, and return its marks."""
        self.best = present, self._marks(present)
        self.attempts[present.recipe.key] = Attempt(present.recipe.describe(), *self.best)
        return self.best[1]

    def _seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def _pass_seconds(self, seconds: float) -> float:
        """Return how long a trial takes, if its network takes these `seconds` for a photo."""
        photos = len(self.workshop.present) + len(self.workshop.checks)
        return SLACK * photos * (seconds + self.workshop.photos.reading_seconds + OVERHEAD)

    def _expected_seconds(self, recipe: Recipe) -> float:
        """Return a network's time for a photo by the last trial that tells of it, or else 0."""
        for attempt in reversed(self.attempts.values()):
            cost = attempt.trial and relative_cost(recipe, attempt.trial.recipe)
            if attempt.trial and cost:
                return cost * attempt.trial.seconds
        return 0.0

    def _run(self, recipe: Recipe, most_seconds: float) -> Trial | None:
        """Return a recipe's trial, unless that would take too long."""
        finished = self.workshop.finished(recipe)
        if finished or self._pass_seconds(self._expected_seconds(recipe)) > most_seconds:
            return finished
        encoder = self.workshop.encoder(recipe)
        seconds = seconds_per_photo(encoder)
        if self._pass_seconds(seconds) > most_seconds:
            return None
        log.info("Trying %s", recipe.describe())
        return self.workshop.run(recipe, encoder, seconds)

    def attempt(self, recipe: Recipe, share: float | None = 1.0) -> None:
        """Try a network within any `share` of the time left, and keep it if it is the best yet."""
        earlier = self.attempts.get(recipe.key)
        if earlier and earlier.reason != NO_TIME:
            return
        try:
            trial = self._run(recipe, share * self._seconds_left() if share else math.inf)
            marks = self._marks(trial) if trial else None
        except CannotWriteError:
            raise
        except FecamError as error:  # such as a size that the network cannot take, or no download
            self.attempts[recipe.key] = Attempt(recipe.describe(), reason=error.cause)
            return
        self.attempts[recipe.key] = Attempt(
            recipe.describe(), trial, marks, None if trial else NO_TIME
        )
        present = next(iter(self.attempts.values())).marks
        if trial and marks and present and marks.beats(self.best[1]):
            is_no_worse = (marks.accuracy_beside(present) or 0) >= (
                present.accuracy_beside(marks) or 0
            )
            if is_no_worse:
                self.best = trial, marks

    def _plan_training(self, base: Recipe) -> Settings | None:
        """Return the size and the epochs of the best training that there is time for."""
        shop, asked = self.workshop, self.ideas.pinned.only("training")
        photos, seconds = len(shop.training_photos), self._expected_seconds(base)
        wanted = asked.epochs or min(max(EPOCHS, math.ceil(FEWEST_SHOWN / photos)), MOST_EPOCHS)
        largest = base.size
        if self.ideas.photo_side <= LARGEST_THUMBNAIL:
            largest = min(largest, THUMBNAIL_TRAINING_SIZE)
        trial_seconds = seconds * (self._trial_size(base) / base.size) ** 2
        sizes = [largest, *(size for size in TRAINING_SIZES if size < largest)]
        for size in [base.size] if base.settings.resize else sizes:
            at_size = seconds * (size / base.size) ** 2
            epoch = SLACK * photos * (TRAINING_COST * at_size + shop.photos.reading_seconds)
            epochs = (self._seconds_left() - 1.3 * self._pass_seconds(trial_seconds)) // epoch
            if epochs >= wanted:
                break
        if epochs < (asked.epochs or 1):
            return None
        return Settings(img_size=size, epochs=int(min(epochs, wanted))).over(asked)

    def _trial_size(self, base: Recipe) -> int:
        """Return the input's side at which adapters are tried. They may train at a smaller one."""
        is_fixed = self.ideas.pinned.img_size or base.settings.resize
        if is_fixed or self.ideas.photo_side > LARGEST_THUMBNAIL:
            return base.size
        return min(base.size, THUMBNAIL_TRIAL_SIZE)

    def adapt(self, base: Recipe) -> None:
        """Train adapters for a network if there is time, and try them."""
        description, shop = f"{base.describe()}, adapted", self.workshop
        if not self.can_adapt or description in self.attempts:
            return
        reason = None
        if sum(map(len, shop.photos.classes.values())) < FEWEST_TO_ADAPT_ON:
            reason = f"adapting takes {FEWEST_TO_ADAPT_ON} photos"
        elif not shop.is_spared.any():
            reason = "no class has a photo to spare for testing it"
        else:
            plan = Settings() if shop.begun_training(base) else self._plan_training(base)
            try:
                if plan is not None:
                    adapted = shop.adapted(base, plan).changed(img_size=self._trial_size(base))
                    self.attempt(adapted, share=None)  # the training must not be in vain
                    return
                reason = NO_TIME
            except CannotWriteError:
                raise
            except FecamError as error:  # such as an ONNX file, which cannot be trained
                reason = error.cause
        self.attempts[description] = Attempt(description, reason=reason)

    def _follow(
        self, ideas: Sequence[Callable[[Recipe], Recipe]], start: Recipe, share: float
    ) -> None:
        """Try each idea in turn, on the winner so far, or on `start` while there is none."""
        for idea in ideas:
            self.attempt(idea(self._winner_or(start)), share)

    def _winner_or(self, start: Recipe) -> Recipe:
        is_present = self.best[0] is next(iter(self.attempts.values())).trial
        return start if is_present else self.best[0].recipe

    def run(self, start: Recipe) -> None:
        """Try all that there is time for, from a recipe that has what the user has asked for."""
        ideas = self.ideas
        self.attempt(start)
        promising = [ideas.default_network, ideas.default_input, ideas.more_layers]
        self._follow(promising, start, EARLY_SHARE)
        base = self._winner_or(start).frozen
        self.adapt(base)
        self._follow([*promising, ideas.last_layer, ideas.larger_input], start, 1.0)
        larger = ideas.larger_network(base)
        self.attempt(larger)
        for other in (self._winner_or(start), larger):
            is_new = other.settings.backbone != base.settings.backbone
            if is_new and not other.adapters and self.attempts[other.key].trial:
                self.adapt(other)
