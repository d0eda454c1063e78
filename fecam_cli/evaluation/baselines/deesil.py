"""`deesil`: one SVM per class, trained once, against the other classes of its own task."""

import numpy as np

from fecam_cli.classifier.backend import Floats
from fecam_cli.evaluation.baselines import Baseline, Labels
from fecam_cli.evaluation.baselines.fetril import one_against_rest


class Deesil(Baseline):
    fewest_classes = 2

    def learn(self, x: Floats, y: Labels) -> None:
        """Fit an SVM for each new class of the task, against the task's other classes."""
        present = np.unique(y)
        untrained = ~self.weights[:, present].any(axis=0)  # a class that returns keeps its SVM
        if untrained.any():
            weights, biases = one_against_rest(x, y, self.seed)
            self.weights[:, present[untrained]] = weights[:, untrained]
            self.biases[present[untrained]] = biases[untrained]


BASELINE = Deesil
