"""The list of commands in `fecam --help`, by job."""

from typing import Any

from typer.core import TyperGroup

JOBS = {
    "Teach it your photos": ("add", "remove", "rename", "combine", "forget", "undo", "redo"),
    "Put it to work": ("predict", "serve", "bundle", "export"),
    "Run the four stages": ("train-base", "extract", "fit", "evaluate", "run", "status"),
    "Prepare a run": ("init", "inspect", "fetch", "import"),
    "Study the results": ("tune", "compare", "ablate", "table"),
}


class Overview(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return [name for names in JOBS.values() for name in names]

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for job, names in JOBS.items():
            with formatter.section(job):
                formatter.write_dl(
                    [(n.ljust(width), self.commands[n].get_short_help_str(100)) for n in names]
                )
