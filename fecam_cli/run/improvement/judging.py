"""Which of two networks makes the better classifier, by photos that neither has learned from."""

from dataclasses import dataclass, replace

import numpy as np

from fecam_cli.classifier import formula as formulas
from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.calibrating import estimate, fit_sharpness, log_losses
from fecam_cli.classifier.held_out import ClassSamples, Fold, held_out_folds
from fecam_cli.classifier.incremental import CounterExamples, IncrementalClassifier
from fecam_cli.data.samples import Indices, Samples
from fecam_cli.run.improvement.finding import TaughtPhotos
from fecam_cli.run.improvement.trials import Trial
from fecam_cli.settings import Settings
from fecam_cli.store.photo_index import PhotoIndex
from fecam_cli.store.stats import StatsHeader

# A network wins if its log loss is lower by some standard errors: this number over that of the
# photos, within the bounds. So a few photos must show a clear gain, where chance could do harm.
DOUBT, DOUBT_BOUNDS = 100, (0.5, 2.0)
LEAST_GAIN = 0.01  # in log loss, below which a change is not worth making


def _distinct(index: PhotoIndex, rows: Indices) -> Indices:
    """Return these rows, less any photo that the network sees just as it sees an earlier one."""
    return rows[np.sort(np.unique(index.fingerprints[rows], return_index=True)[1])]


def relearned(
    header: StatsHeader, photos: TaughtPhotos, trial: Trial
) -> tuple[StatsHeader, IncrementalClassifier]:
    """Return a classifier with the header's classes and method, from a trial's features.

    The header that comes with it has the formula that suits the features.
    """
    index = trial.index
    non_negative, width = bool(index.features.min() >= 0), index.features.shape[1]
    given = Settings.recorded(header.given).only("classifier")
    given = given.over(Settings(method=header.formula.method))
    formula, space = formulas.resolve(given, non_negative)
    source = replace(header.source, width=width, non_negative=non_negative)
    header = replace(header.with_formula(given, formula), space=space, source=source)
    classifier = header.empty_classifier().with_trained_images(index.fingerprints[trial.trained_on])
    for task in header.tasks:
        rows = {name: _distinct(index, photos.classes[name]) for name in task.classes}
        classes = {n: (index.features[own], index.fingerprints[own]) for n, own in rows.items()}
        classifier = classifier.add_features(classes)
        header = header.with_added(classes)
    counter = index.take(_distinct(index, photos.counter_examples))
    more = CounterExamples(counter.features, counter.fingerprints)
    return header, classifier.with_counter_examples(more)


def _is_clear(gains: Floats, errors: float) -> bool:
    """Return whether the mean of these gains lies more than so many standard errors above 0."""
    return len(gains) > 1 and bool(gains.mean() > errors * gains.std(ddof=1) / len(gains) ** 0.5)


@dataclass(frozen=True)
class PhotoScores:
    """How one trial did on each photo. A photo that it could not be tested on has no loss."""

    losses: Floats  # the log loss, which tells trials apart even where all are right; or NaN
    is_right: np.ndarray

    @property
    def is_tested(self) -> np.ndarray:
        return ~np.isnan(self.losses)

    def accuracy_beside(self, other: "PhotoScores") -> float | None:
        """Return the percentage that is right, of the photos that both were tested on."""
        both = self.is_tested & other.is_tested
        return 100 * float(self.is_right[both].mean()) if both.any() else None

    def beats(self, other: "PhotoScores") -> bool:
        """Return whether this trial is clearly better, on the photos that both were tested on."""
        gains = (other.losses - self.losses)[self.is_tested & other.is_tested]
        errors = float(np.clip(DOUBT / max(len(gains), 1), *DOUBT_BOUNDS))
        return _is_clear(gains, errors) and bool(gains.mean() > LEAST_GAIN)

    def is_surely_more_often_right(self, other: "PhotoScores") -> bool:
        """Return whether this trial gets more photos right, by more than chance would explain."""
        gains = (self.is_right.astype(float) - other.is_right)[self.is_tested & other.is_tested]
        return _is_clear(gains, max(DOUBT_BOUNDS))


def score(header: StatsHeader, photos: TaughtPhotos, checks: Samples, trial: Trial) -> PhotoScores:
    """Test a trial's classifier: on the photos of `--check`, or else on held-out ones."""
    _, classifier = relearned(header, photos, trial)
    if len(checks):
        column_of = {name: column for column, name in enumerate(classifier.names)}
        columns = np.array([column_of.get(name, -1) for name in checks.class_names])[checks.labels]
        places, count = [np.arange(len(checks))], len(checks)
        folds = [Fold(columns, places[0], trial.checks, classifier.distances(trial.checks))]
    else:
        index, count = trial.index, len(trial.index)
        rows = {name: _distinct(index, photos.classes[name]) for name in classifier.names}
        samples = {
            n: ClassSamples(index.features[r], ~trial.trained_on[r]) for n, r in rows.items()
        }
        folds = list(held_out_folds(classifier, samples))
        starts = np.cumsum([0, *map(len, rows.values())])
        all_rows = np.concatenate(list(rows.values()))
        places = [all_rows[starts[fold.columns] + fold.rows] for fold in folds]

    sharpness = fit_sharpness(folds, estimate(classifier).sharpness)
    scores = PhotoScores(np.full(count, np.nan), np.zeros(count, bool))
    for fold, place in zip(folds, places, strict=True):
        scores.losses[place] = log_losses(fold.distances, fold.columns, sharpness)
        scores.is_right[place] = fold.distances.argmin(axis=1) == fold.columns
    return scores
