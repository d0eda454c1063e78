"""Exemplar-free class-incremental learning with FeCAM.

`ImageClassifier` works on images and `FeCAM` on features. They are the only public names.
"""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fecam_cli.version import __version__ as __version__

if TYPE_CHECKING:
    from fecam_cli.api.estimator import FeCAM
    from fecam_cli.api.image_classifier import ImageClassifier

__all__ = ["FeCAM", "ImageClassifier"]

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    # Imported on demand: scikit-learn takes longer to load than most commands take to run.
    if module := {"FeCAM": "estimator", "ImageClassifier": "image_classifier"}.get(name):
        return getattr(import_module(f"{__name__}.api.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
