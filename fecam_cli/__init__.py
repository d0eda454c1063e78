"""Exemplar-free class-incremental learning with FeCAM. `FeCAM` is the only public name."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fecam_cli.estimator import FeCAM

__version__ = "0.1.0"
__all__ = ["FeCAM"]


def __getattr__(name: str) -> Any:
    # Imported on demand: scikit-learn takes longer to load than most commands take to run.
    if name == "FeCAM":
        from fecam_cli.estimator import FeCAM

        return FeCAM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
