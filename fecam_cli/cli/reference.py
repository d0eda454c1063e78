"""Prints docs/cli.md from the commands themselves: `make reference`."""

import inspect
from typing import Any

import typer.main

from fecam_cli.cli.commands import app
from fecam_cli.cli.flags import COMMON
from fecam_cli.settings import FIELDS, GROUPS, flag, names_in

INTRODUCTION = """\
# Command reference

<!-- Made by `make reference`. Change the commands, not this page. -->

Results go to standard output; progress, notes and errors to standard error. The exit status is 0
when done, 2 for wrong usage, 128 plus the number of a signal that stopped the job, and 1 for
anything else. [Settings](#settings) mean the same in every command, and can stand in `fecam.toml`.
"""


def _row(parameter: Any) -> str:
    spellings = " / ".join([*parameter.opts, *parameter.secondary_opts])
    usage = f"{spellings} {parameter.metavar or ''}".strip().replace("|", "\\|")
    return f"| `{usage}` | {parameter.help} |"


def _table(parameters: list[Any]) -> list[str]:
    return ["| flag | meaning |", "|---|---|", *map(_row, parameters), ""] if parameters else []


def _is_setting(parameter: Any) -> bool:
    """Return whether a flag is the setting of its name, and not a list of values for it."""
    return parameter.name in FIELDS and parameter.help == FIELDS[parameter.name]["help"]


def _settings_taken(names: set[str]) -> str:
    """Whole groups by their name, the rest one by one."""
    parts = []
    for group in GROUPS:
        members = names_in(group)
        if names.issuperset(members):
            parts.append(f"[{group}](#{group})")
        else:
            parts += [f"`{flag(name)}`" for name in members if name in names]
    return ", ".join(parts)


def reference() -> str:
    group: Any = typer.main.get_command(app)
    lines = [INTRODUCTION]
    shared: dict[str, Any] = {}
    for name in group.list_commands(None):
        command = group.commands[name]
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        options = [p for p in command.params if p not in arguments]
        common = [p for p in options if p.name in COMMON or _is_setting(p)]
        shared |= {p.name: p for p in common}
        words = [(p.metavar or p.name.upper(), p.required) for p in arguments]
        usage = " ".join(["fecam", name, *(w if needed else f"[{w}]" for w, needed in words)])
        lines += [f"## `{usage}`", "", inspect.cleandoc(command.help), ""]
        lines += [f"`{p.metavar or p.name.upper()}`: {p.help}\n" for p in arguments if p.help]
        lines += _table([p for p in options if p not in common])
        taken = [f"`{p.opts[0]}`" for p in common if p.name not in FIELDS]
        settings = _settings_taken({p.name for p in common})
        lines += [f"Also takes {'; '.join(filter(None, [', '.join(taken), settings]))}.", ""]

    lines += ["## Common flags", "", *_table([p for p in shared.values() if p.name not in FIELDS])]
    lines += ["## Settings", ""]
    for section in GROUPS:
        members = [shared[name] for name in names_in(section)]
        lines += [f"### {section}", "", *_table(members)]
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference(), end="")
