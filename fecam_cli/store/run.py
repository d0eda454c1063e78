"""The files of a run directory."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Run:
    root: Path

    @property
    def config(self) -> Path:
        return self.root / "fecam.toml"

    @property
    def backbone(self) -> Path:
        return self.root / "backbone.safetensors"

    @property
    def training(self) -> Path:
        """The state of a training that has not ended yet."""
        return self.root / "training.safetensors"

    @property
    def features(self) -> Path:
        return self.root / "features"

    @property
    def stats(self) -> Path:
        return self.root / "stats.h5"

    @property
    def results(self) -> Path:
        return self.root / "results.json"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    def study(self, name: str, suffix: str) -> Path:
        """The output of `compare` or `ablate`."""
        return self.root / f"{name}{suffix}"

    @property
    def reports(self) -> list[Path]:
        """Every file of results that a command may have left."""
        studies = [
            self.study(n, suffix) for n in ("compare", "ablate") for suffix in (".json", ".html")
        ]
        return [self.results, self.report, *studies]
