"""The files of a run directory."""

import os
import re
import shlex
from pathlib import Path

from fecam_cli.data.splits import SPLITS
from fecam_cli.settings import DEFAULT_RUN_DIR
from fecam_cli.store.files import locate

_RESULTS = (
    "results.json",
    "report.html",
    "compare.json",
    "compare.html",
    "ablate.json",
    "ablate.html",
)


class Run:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.config = root / "fecam.toml"
        self.backbone = root / "backbone.safetensors"
        self.training = root / "training.safetensors"  # the state of one that has not ended yet
        self.features = root / "features"
        self.stats = root / "stats.h5"
        self.forgotten = root / "forgotten.json"
        self.history = root / "undo-history"
        self.results, self.report = root / _RESULTS[0], root / _RESULTS[1]
        self.earlier_results = root / "earlier-results"
        self.has_stepped = False  # this command has added a step to the history

    @property
    def all_results(self) -> list[Path]:
        return [*(self.root / name for name in _RESULTS), self.earlier_results]

    def owns(self, path: Path) -> bool:
        """Whether a path lies in the run directory, and is not a link out of it."""
        return path.resolve().is_relative_to(self.root.resolve())

    def locate(self, path: Path) -> Path:
        """Where a file is now, if it is gone from `path` because the run has moved with it."""
        return locate(self.root, path)

    def is_reserved(self, path: Path) -> bool:
        """Whether a path is a file of this run or another, or lies in one of this run's folders."""
        files = [self.config, self.backbone, self.training, self.stats, self.forgotten]
        names = {each.name for each in files} | {*_RESULTS, ".lock"}
        names |= {f"{split}.h5" for split in SPLITS}
        folders, real = (self.features, self.history, self.earlier_results), path.resolve()
        inside = any(real.is_relative_to(folder.resolve()) for folder in folders)
        is_graph = real.match("network-*.onnx") and real.with_name(self.stats.name).exists()
        return inside or is_graph or not names.isdisjoint((path.name, real.name))

    def command_line(self, command: str) -> str:
        """A command as it is to be typed: with `--run-dir`, if this run needs it."""
        if self.root == Path(os.environ.get("FECAM_RUN_DIR") or DEFAULT_RUN_DIR):
            return command
        return f"{command} --run-dir {shlex.quote(str(self.root))}"

    def addressed(self, text: str) -> str:
        """The text with `--run-dir` in each `fecam …` that it quotes, if they need it."""
        return re.sub(r"`(fecam [^`]+)`", lambda found: f"`{self.command_line(found[1])}`", text)
