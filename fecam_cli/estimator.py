"""Where pickles of version 0.1 look for `FeCAM`, and for the classes of its attributes."""

import sys
from types import ModuleType, SimpleNamespace

from fecam_cli.api.estimator import FeCAM as FeCAM
from fecam_cli.classifier.formula import Formula, Space

# Pickle loads this module first, since `FeCAM` is the outermost of these objects.
_methods = ModuleType("fecam_cli.methods")
vars(_methods).update(
    Formula=Formula, Space=Space, Moments=SimpleNamespace, ClassModel=SimpleNamespace
)
for _name in ("formula", "moments", "model"):
    sys.modules.setdefault(f"fecam_cli.methods.{_name}", _methods)
