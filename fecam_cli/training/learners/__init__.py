"""The methods that train the network on every task. Each is named in `settings.LEARNERS`.

In their formulas CE is the cross-entropy, KD the distillation from the last task's network over
the old classes, and r the share of old classes. Unless a docstring names other code, the settings
are those with which PyCIL (Zhou et al., 2023) runs the method on CIFAR-100.
"""

from importlib import import_module

from fecam_cli.training.learner import Learner


def learner_named(name: str) -> type[Learner]:
    """Return the class of the learner that `--methods` calls `name`."""
    return import_module(f"{__name__}.{name.replace('-', '_')}").LEARNER
