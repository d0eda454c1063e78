"""Loading and running a user's own Python, named MODULE:NAME."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from fecam_cli.errors import FecamError, UsageError, some

_MACHINERY = (
    str(Path(__file__).parent),
    contextmanager.__code__.co_filename,
    importlib.__file__,
    "<frozen",
)


@contextmanager
def users_code(name: str) -> Iterator[None]:
    """Run a user's code: report its errors with their traceback, and its prints on stderr."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except FecamError:
        raise
    except (Exception, SystemExit) as error:
        trace = traceback.TracebackException.from_exception(error)
        trace.stack[:] = [each for each in trace.stack if not each.filename.startswith(_MACHINERY)]
        raise FecamError(f"{name} has failed:\n{''.join(trace.format()).rstrip()}") from error


def _import_file(file: Path) -> Any:
    """Run a Python file as a new module, under a name that no installed module has."""
    spec: Any = importlib.util.spec_from_file_location(f"_users_{file.stem}", file.resolve())
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Python's cache would miss an edit of the same length within the same second.
    exec(compile(file.read_bytes(), spec.origin, "exec"), vars(module))
    return module


def _import_module(place: str, name: str) -> Any:
    """Import `place`: as a file if there is one, else as a module. Errors give `name`."""
    is_path = place.endswith(".py")
    package = place.partition(".")[0]
    file = Path(place if is_path else f"{place}.py")
    folder = str(file.parent.resolve())
    if folder not in sys.path:
        sys.path.append(folder)  # for the modules beside it
    is_module = not is_path and package.isidentifier() and importlib.util.find_spec(package)
    if not (file.is_file() or is_module):
        raise UsageError(f"there is no file {file} and no module for {name}", "check the name")
    with users_code(name):
        return _import_file(file) if file.is_file() else importlib.import_module(place)


def load_class(name: str) -> Any:
    """Return the class or function that `mine:Mine` names, in ./mine.py or in a module."""
    place, _, wanted = name.rpartition(":")
    module = _import_module(place, name)
    kind = getattr(module, wanted, None)
    if not callable(kind):
        classes = inspect.getmembers(module, inspect.isclass)
        own = [key for key, value in classes if value.__module__.startswith(module.__name__)]
        hint = f"did you mean {some(own)}?" if own else "define it there"
        raise UsageError(f"{place} has no class '{wanted}'", hint)
    return kind


def digest_of_source(kind: Any) -> str:
    """Return a digest of the file that defines a class, and of those of its base classes.

    fecam's and torch's own files are left out, so that an upgrade does not outdate a long training.
    """
    total = hashlib.sha256()
    for each in getattr(kind, "__mro__", [kind]):
        module = inspect.getmodule(each)
        file = getattr(module, "__file__", None)
        if module and file and module.__name__.partition(".")[0] not in (__package__, "torch"):
            total.update(Path(file).read_bytes())
    return total.hexdigest()[:16]
