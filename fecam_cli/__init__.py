"""Exemplar-free class-incremental learning with FeCAM. `FeCAM` is the only public name."""

from typing import TYPE_CHECKING, Any

from fecam_cli.version import __version__ as __version__

if TYPE_CHECKING:
    from fecam_cli.api.estimator import FeCAM

__all__ = ["FeCAM"]


def __getattr__(name: str) -> Any:
    # Imported on demand: scikit-learn takes longer to load than most commands take to run.
    if name == "FeCAM":
        from fecam_cli.api.estimator import FeCAM

        return FeCAM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
