"""What is true of each command after a signal has stopped it."""

_RESUMES = ("sort", "improve", "train-base", "extract", "run", "compare", "ablate")
_CHANGES_CLASSES = (
    "add",
    "improve",
    "relabel",
    "remove",
    "rename",
    "combine",
    "forget",
    "undo",
    "redo",
)
_ONLY_READS = ("predict", "status", "inspect", "tune")


def after_a_stop(command: str, has_changed_the_run: bool, is_adapting: bool) -> str:
    """Return what a stopped command has left, and whether to run it again."""
    if command == "serve":
        return "The server no longer answers"
    if command == "teach":
        return "The page no longer answers. All that it has saved is in the run"
    if command in _ONLY_READS:
        return "Nothing was changed"
    if command == "forget" and has_changed_the_run:
        return "The classes are forgotten. If the network had learned them, run it again to go on"
    if command in _CHANGES_CLASSES and has_changed_the_run:
        return "The change was made all the same, so do not repeat it: `fecam status` shows it"
    if command in _RESUMES or (command == "add" and is_adapting):
        return "Finished work is kept: run the same command to go on"
    if command in _CHANGES_CLASSES:
        return "The classes are as they were before"
    return "No file is left half written: run the same command to start again"
