"""Opening pickles of fecam 0.1, which look for `FeCAM` in a module of this name.

Later pickles hold a `stats.h5`, and so need nothing but `store/migrate.py`.
"""

import io
import sys
from dataclasses import fields, is_dataclass, replace
from types import ModuleType, SimpleNamespace
from typing import Any, cast

from fecam_cli.api import estimator
from fecam_cli.classifier.forms import model_from_record
from fecam_cli.classifier.formula import Formula, Space
from fecam_cli.classifier.incremental import NO_IMAGES, Summary, loader
from fecam_cli.classifier.moments import Moments
from fecam_cli.store.stats import write_stats

# The classes of its attributes. Pickle loads this module first, as `FeCAM` is the outermost object.
_methods = ModuleType("fecam_cli.methods")
vars(_methods).update(
    Formula=Formula, Space=Space, Moments=SimpleNamespace, ClassModel=SimpleNamespace
)
for _name in ("formula", "moments", "model"):
    sys.modules.setdefault(f"fecam_cli.methods.{_name}", _methods)


def _with_current_fields(record: Any) -> Any:
    """Rebuild an unpickled dataclass, so that the fields that it lacks get their defaults."""
    if not is_dataclass(record):
        return record
    known = vars(record).keys() & {each.name for each in fields(record)}
    values = {name: _with_current_fields(getattr(record, name)) for name in known}
    return cast(Any, type(record))(**values)


def _as_stats_file(state: dict[str, Any]) -> bytes:
    """Take the attributes that hold what was learned out of `state`, and return them as a file."""
    header, images = _with_current_fields(state.pop("_header")), state.pop("_fingerprints")
    del state["classes_"]
    classifier = replace(
        header.empty_classifier(),
        tasks=header.tasks,
        summaries={
            key: Summary(loader(Moments.from_record(vars(each))), images.get(key, NO_IMAGES))
            for key, each in state.pop("_moments").items()
        },
        models={n: loader(model_from_record(vars(m))) for n, m in state.pop("_models").items()},
        shared=loader(state.pop("_shared")),
    )
    classifier = replace(classifier, taught={n: classifier.summary(n) for n in header.added})
    header = replace(header, feature_names=list(state.get("feature_names_in_", ())) or None)
    file = io.BytesIO()
    write_stats(file, header, classifier)
    return file.getvalue()


class FeCAM(estimator.FeCAM):
    """Turns into today's `FeCAM` as it is unpickled."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_header" in state:
            state["_fitted"] = _as_stats_file(state)
        super().__setstate__({"rank": None} | state)
        self.__class__ = estimator.FeCAM
