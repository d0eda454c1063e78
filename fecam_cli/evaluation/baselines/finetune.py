"""`finetune`: a softmax head, trained by Adam on the current task alone."""

from typing import Any

import numpy as np
from sklearn.neural_network import MLPClassifier

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.transforms import unit
from fecam_cli.evaluation.baselines import Baseline, Labels

HEAD_EPOCHS = 10


class Finetune(Baseline):
    def __init__(self, feature_dim: int, classes: int, seed: int) -> None:
        super().__init__(feature_dim, classes, seed)
        self.outputs = np.arange(max(classes, 3))  # two classes would get a single output
        self.head: Any = MLPClassifier((), random_state=np.random.RandomState(seed))

    def transform(self, x: Floats) -> Floats:
        """Scale each row so that its entries have a mean square of 1."""
        return unit(x) * x.shape[1] ** 0.5

    def learn(self, x: Floats, y: Labels) -> None:
        """Train the head further, on these samples alone."""
        x = self.transform(x)
        self.head.batch_size = max(1, min(128, len(x) // 32))
        for _ in range(HEAD_EPOCHS):
            self.head.partial_fit(x, y, classes=self.outputs)
        self.weights = self.head.coefs_[0]
        self.biases = self.head.intercepts_[0]


BASELINE = Finetune
