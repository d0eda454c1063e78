"""What a learner holds outside `state_dict`, and would therefore lose if it were resumed."""

import hashlib
import pickle
from typing import Any

from torch import nn

from fecam_cli.training.learner import Learner

_NOT_THE_LEARNERS = {*vars(nn.Module()), "task", "exemplars"}  # torch's, and the loop's


def _fingerprint(value: object) -> str:
    try:
        return hashlib.sha256(pickle.dumps(value)).hexdigest()
    except (pickle.PicklingError, AttributeError, TypeError):  # as for a lambda or an open file
        return repr(value)


def unsaved_attributes(learner: Learner) -> dict[str, str]:
    """Return a fingerprint of each plain attribute of a learner, its classes and its network."""
    values: dict[str, Any] = {}
    for owner in type(learner).__mro__:
        if issubclass(owner, Learner):
            values |= {k: v for k, v in vars(owner).items() if not k.startswith("__")}
    values = {name: value for name, value in values.items() if isinstance(value, list | dict | set)}
    values |= vars(learner.network) | vars(learner)
    return {
        name: _fingerprint(value)
        for name, value in values.items()
        if name not in _NOT_THE_LEARNERS and name not in learner.DERIVED
    }
