"""Reading a pickle as data: whatever it would call or build is replaced by an inert record."""

import pickle
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Inert(dict[Any, Any]):
    """Stands in for any object or call, and only keeps what the pickle gives it."""

    arguments: tuple[Any, ...] = ()
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert(*arguments)

    def append(self, item: Any) -> None:
        self[len(self)] = item

    add = append


class InertUnpickler(pickle.Unpickler):
    """Builds lists, dicts, numbers and strings, and an `Inert` in place of anything else."""

    def find_class(self, module: str, name: str) -> Any:
        return Inert


def to_array(value: Any) -> NDArray[Any]:
    """Return the NumPy array that an `Inert` stands in for, or that of a list; else raise."""
    if not isinstance(value, Inert):
        return np.array(value)
    if value.state:
        _, shape, dtype, by_column, data = value.state
    else:  # protocol 5
        data, dtype, shape, order = value.arguments[:4]
        by_column = order == "F"
    if isinstance(data, Inert):  # Python 3 writes bytes as text under protocol 2
        data = data.arguments[0]
    kind = np.dtype(str(dtype.arguments[0])).newbyteorder(dtype.state[1] if dtype.state else "=")
    buffer = data.encode("latin1") if isinstance(data, str) else data
    return np.frombuffer(buffer, kind).reshape(shape, order="F" if by_column else "C")
