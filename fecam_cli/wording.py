"""Messages in the words of whoever reads them.

Every message is written once. It spells a setting as its flag (--img-size 16), and quotes a command
in backticks (`fecam undo`). A `Wording` then turns it into what one kind of user would type.
"""

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fecam_cli.errors import FecamError
from fecam_cli.settings import DEFAULT_RUN_DIR, FIELDS

Wording = Callable[[str], str]

_COMMAND = re.compile(r"`fecam ([^`]+)`")
# A flag and the word after it. Within quotes or a path, two hyphens are a user's own text.
_FLAG = re.compile(r"(?<![^\s(])--([a-z][a-z0-9-]*)(?: ([\w.:]*\w))?")
_SWITCHES = ("force", "report", "analyses", "last", "all_tasks", "none", "link")
_OPTIONS = (
    "label",
    "task",
    "top",
    "methods",
    "seeds",
    "rows",
    "figures",
    "figure_format",
    "distances",
    "check",
    "minutes",
    "into",
)
_METHODS = {"import": "import_features"}  # where a command's name is a keyword of Python


def for_command_line(run_dir: Path) -> Wording:
    """Return the wording that makes each quoted command one that this user can type.

    It adds `--run-dir` if this run needs it, and names a bundle's program if that is running.
    """
    is_default = run_dir == Path(os.environ.get("FECAM_RUN_DIR") or DEFAULT_RUN_DIR)
    program = shlex.join(["python", sys.argv[0]]) if sys.argv[0].endswith(".pyz") else "fecam"

    def as_typed(command: re.Match[str]) -> str:
        if is_default or "--run-dir" in command[1]:
            return f"`{program} {command[1]}`"
        return f"`{program} {command[1]} --run-dir {shlex.quote(str(run_dir))}`"

    return lambda text: _COMMAND.sub(as_typed, text)


def for_python(text: str) -> str:
    """Return the text with keywords in place of flags, and calls in place of commands."""
    return _FLAG.sub(_flag_as_keyword, _COMMAND.sub(_command_as_call, text))


def _switch_as_keyword(name: str) -> str | None:
    """Return "amp=False" for "no_amp", and so on. Returns None if the name is not a switch's."""
    stem = name.removeprefix("no_")
    if stem in _SWITCHES or (stem in FIELDS and FIELDS[stem]["rule"].kind is bool):
        return f"{stem}={stem == name}"
    return None


def _as_keyword(name: str, word: str) -> str:
    """Return a flag's name and the word for its value as a keyword argument."""
    is_number = name in ("task", "minutes") or (
        name in FIELDS and FIELDS[name]["rule"].kind in (int, float)
    )
    return f"{name}={word if is_number else repr(word)}"


def _is_value_of(name: str, word: str) -> bool:
    """Return whether a word after a flag is its value, and not the sentence going on."""
    if name not in FIELDS:
        return False
    rule = FIELDS[name]["rule"]
    if rule.holds is bool:  # it takes any text, so only a placeholder or a name can be told
        return word.isupper() or not word.isalpha()
    try:
        return bool(rule.holds(rule.kind(word)))
    except ValueError:
        return False


def _flag_as_keyword(found: re.Match[str]) -> str:
    name, word = found[1].replace("-", "_"), found[2]
    rest = f" {word}" if word else ""
    if name == "run_dir":
        return "run directory" + rest
    if word == "must":  # "--amp must be …" speaks of the setting, and of no value
        return f"`{name}` must"
    if switch := _switch_as_keyword(name):
        return switch + rest
    if word and _is_value_of(name, word):
        return _as_keyword(name, word)
    if name in FIELDS or name in _OPTIONS:
        return f"`{name}`{rest}"
    return found[0]


def _command_as_call(found: re.Match[str]) -> str:
    try:
        command, *words = shlex.split(found[1])
    except ValueError:  # it quotes a path that has an apostrophe
        command, *words = found[1].split()
    arguments, keywords = [], []
    while words:
        word = words.pop(0)
        name = word.removeprefix("--").replace("-", "_")
        if not word.startswith("--"):
            arguments.append(repr(word))
        elif switch := _switch_as_keyword(name):
            keywords.append(switch)
        elif words:
            keywords.append(_as_keyword(name, words.pop(0)))
        else:  # such as `fecam init --list`, which has no call
            return found[0]
    method = _METHODS.get(command, command.replace("-", "_"))
    return f"`{method}({', '.join(arguments + keywords)})`"


def word_command(command: str, wording: Wording) -> str:
    """Return a command that stands alone, without backticks, in this wording."""
    return wording(f"`{command}`")[1:-1]


@contextmanager
def errors_worded(wording: Wording) -> Iterator[None]:
    """Put the cause and the remedy of any `FecamError` from the block into this wording."""
    try:
        yield
    except FecamError as error:
        error.cause = wording(error.cause)
        error.remedy = error.remedy and wording(error.remedy)
        error.args = (str(error),)
        raise
