"""How `--help` is laid out: commands by job, and each command's everyday flags first."""

import logging
from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperGroup

from fecam_cli.errors import UsageError
from fecam_cli.settings import FIELDS

log = logging.getLogger(__name__)

JOBS = {
    "Teach it your photos": ("teach", "add", "sort", "improve"),
    "Mend it": ("relabel", "remove", "rename", "combine", "forget", "undo", "redo"),
    "Put it to work": ("predict", "serve", "bundle", "export"),
    "Run the four stages": ("train-base", "extract", "fit", "evaluate", "run"),
    "Prepare and look at a run": ("status", "init", "inspect", "fetch", "import"),
    "Study the results": ("tune", "compare", "ablate", "table"),
}
# The flags that most calls of a command need. Its other ones follow, under these headings.
EVERYDAY = {
    "add": ("label", "none", "min_confidence", "skip_broken"),
    "teach": ("port", "open"),
    "sort": ("into", "link", "skip_broken", "json"),
    "improve": ("check", "minutes", "json"),
    "relabel": ("label",),
    "remove": ("label", "none"),
    "rename": ("force",),
    "predict": ("top", "min_confidence", "skip_broken", "json", "jsonl"),
    "serve": ("host", "port", "allow_host", "min_confidence"),
    "export": ("force",),
    "train-base": ("dataset", "backbone", "epochs", "adapt", "init_cls", "force"),
    "extract": ("dataset", "backbone", "img_size", "force"),
    "fit": ("task", "init_cls", "increment", "method", "force"),
    "evaluate": ("report", "json"),
    "run": ("preset", "dataset", "backbone", "init_cls", "increment", "method", "report", "force"),
    "status": ("json",),
    "init": ("show", "preset", "dataset", "backbone", "force"),
    "inspect": ("label_column", "json"),
    "fetch": ("preset", "dataset", "backbone"),
    "import": ("force",),
    "tune": ("gamma1", "gamma2", "method"),
    "compare": ("methods", "dataset", "memory", "seeds", "report", "format"),
    "ablate": ("seeds", "report", "format"),
    "table": ("format", "rows", "sessions", "figures"),
}
HEADINGS = {
    "run": "The experiment",
    "data": "Reading images",
    "protocol": "Tasks",
    "network": "The network",
    "training": "Training",
    "classifier": "The classifier",
    "exemplars": "Exemplars",
    "answers": "Answers",
    "photos": "Your photos",
    "machine": "Speed and hardware",
}
_FIRST, _LAST = "Everyday options", "Other options"
# A second one of these reads as one more, while for other flags it reads as a correction.
_NOT_REPEATABLE = (
    "dataset",
    "label",
    "features",
    "methods",
    "seeds",
    "distances",
    "figures",
    "check",
    "into",
)


class Overview(TyperGroup):
    """The program, whose help lists the commands by job."""

    def list_commands(self, ctx: Any) -> list[str]:
        return [name for names in JOBS.values() for name in names]

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for job, names in JOBS.items():
            rows = [(n.ljust(width), self.commands[n].get_short_help_str(100)) for n in names]
            with formatter.section(job):
                formatter.write_dl(rows)


class Command(TyperCommand):
    """A command whose help groups its flags, and which passes over no repeated flag in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, typed = self.make_parser(ctx).parse_args(args=list(args))
        for option, count in Counter(typed).items():
            if count > 1 and option.name in _NOT_REPEATABLE:
                raise UsageError(f"{option.opts[0]} is given more than once, and takes one value")
            if count > 1 and not option.multiple:
                log.warning("%s is given more than once: the last one counts", option.opts[0])
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        everyday = [*EVERYDAY.get(str(self.name), ()), "run_dir"]
        sections: dict[str, list[Any]] = {
            heading: [] for heading in ("Arguments", _FIRST, *HEADINGS.values(), _LAST)
        }
        parameters = self.get_params(ctx)
        has_tasks = any(parameter.name == "init_cls" for parameter in parameters)
        for parameter in parameters:
            group = FIELDS.get(parameter.name or "", {}).get("group")
            if parameter.param_type_name == "argument":
                heading = "Arguments"
            elif parameter.name in everyday:
                heading = _FIRST
            elif group is None or (group == "protocol" and not has_tasks):
                heading = _LAST
            else:
                heading = HEADINGS[group]
            sections[heading].append(parameter)
        sections[_FIRST].sort(key=lambda parameter: everyday.index(parameter.name))
        for heading, members in sections.items():
            if members:
                with formatter.section(heading):
                    formatter.write_dl([_help_row(ctx, parameter) for parameter in members])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [each for each in self.params if each.param_type_name == "argument"]
        names = [str(each.metavar) if each.required else f"[{each.metavar}]" for each in arguments]
        return [*names, "[OPTIONS]"]


def _help_row(ctx: Any, parameter: Any) -> tuple[str, str]:
    """Return how a parameter is typed and what it means. An argument shows no Python type."""
    if parameter.param_type_name == "argument":
        return parameter.metavar, parameter.help
    return parameter.get_help_record(ctx)
