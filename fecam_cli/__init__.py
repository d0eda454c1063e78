"""Exemplar-free class-incremental learning with FeCAM.

`Run` does all that the commands do. `ImageClassifier` is a small part of it, for images, and
`FeCAM` is a scikit-learn classifier on features. A method that trains the network on every task is
a `Learner`, with one `Phase` or more. They and `FecamError` are the only public names.
"""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fecam_cli.errors import FecamError
from fecam_cli.version import __version__ as __version__
from fecam_cli.wording import for_python

if TYPE_CHECKING:
    from fecam_cli.api.estimator import FeCAM
    from fecam_cli.api.image_classifier import ImageClassifier
    from fecam_cli.run.run import Run
    from fecam_cli.training.learner import Learner, Phase

__all__ = ["FeCAM", "FecamError", "ImageClassifier", "Learner", "Phase", "Run"]

_MODULES = {
    "FeCAM": "api.estimator",
    "ImageClassifier": "api.image_classifier",
    "Learner": "training.learner",
    "Phase": "training.learner",
    "Run": "run.run",
}


class _InPythonsWords(logging.Handler):
    """Rewords each note on its way to the program's own handlers, and prints nothing itself."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = for_python(record.getMessage()), None


logging.getLogger(__name__).addHandler(_InPythonsWords())


def __getattr__(name: str) -> Any:
    # Imported on demand: scikit-learn takes longer to load than most commands take to run.
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
