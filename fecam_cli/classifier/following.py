"""The distances of the same photos to a classifier that changes a little at a time."""

import numpy as np

from fecam_cli.classifier.backend import NUMPY, Floats
from fecam_cli.classifier.forms import whitened
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.classifier.method import method_named
from fecam_cli.classifier.scoring import by_form
from fecam_cli.classifier.transforms import embed


class FollowedDistances:
    """Measures anew only the distances to the classes that have changed.

    What a method shares among all classes stays as it was for the first classifier. So the
    distances are exact for that one, and close for one with a few photos more or less.
    """

    def __init__(self, features: Floats, first: IncrementalClassifier) -> None:
        self._method = method_named(first.formula.method)(first, NUMPY)
        embedded = embed(features, first.formula)
        self._origin = embedded.mean(axis=0).astype(np.float32)
        self._points = np.ones((len(features), 1 + len(self._origin)), np.float32)
        self._points[:, 1:] = embedded - self._origin
        shared = self._method.shared
        self._white = None if shared is None else whitened(self._points, shared)
        self._columns: dict[tuple[str, bytes], Floats] = {}  # by each class's name and photos

    def to(self, classifier: IncrementalClassifier) -> Floats:
        """Return the squared distances (photos, classes)."""
        summaries = {name: classifier.summary(name) for name in classifier.names}
        keys = [(name, np.sort(each.fingerprints).tobytes()) for name, each in summaries.items()]
        changed = [key for key in keys if key not in self._columns]
        models = (self._method.fit([(n, summaries[n].moments())])[0] for n, _ in changed)
        for group in by_form(models, 1):
            members = list(group.values())
            kernel = members[0].kernel(members, self._method.shared, self._origin, NUMPY)
            found = kernel(self._points, self._white).astype(np.float32)
            self._columns |= zip((changed[place] for place in group), found.T, strict=True)
        self._columns = {key: self._columns[key] for key in keys}
        return np.column_stack(list(self._columns.values()))
