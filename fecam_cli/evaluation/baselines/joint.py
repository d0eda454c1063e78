"""`joint`: the head of `finetune`, trained on the features of all tasks so far: a bound."""

import numpy as np

from fecam_cli.classifier.backend import Floats
from fecam_cli.evaluation.baselines import Labels
from fecam_cli.evaluation.baselines.finetune import Finetune


class Joint(Finetune):
    bound = True

    def __init__(self, feature_dim: int, classes: int, seed: int) -> None:
        super().__init__(feature_dim, classes, seed)
        self.x = np.empty((0, feature_dim), dtype=np.float32)
        self.y = np.empty(0, dtype=np.int64)

    def learn(self, x: Floats, y: Labels) -> None:
        self.x = np.concatenate([self.x, x])
        self.y = np.concatenate([self.y, y])
        super().learn(self.x, self.y)


BASELINE = Joint
