"""How much a classifier must store, as the tables of a comparison give it."""

import numpy as np

from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.classifier.method import method_named


def stored_bytes(classifier: IncrementalClassifier) -> int:
    """Return the size of all that the method of a classifier `in_memory` keeps between tasks."""
    records: list[object] = [model() for model in classifier.models.values()]
    if method_named(classifier.formula.method).keeps_moments:
        records += [summary.moments() for summary in classifier.summaries.values()]
    values = [classifier.shared(), *(value for each in records for value in vars(each).values())]
    return sum(value.nbytes for value in values if isinstance(value, np.ndarray))
