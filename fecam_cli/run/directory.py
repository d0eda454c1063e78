"""The names of the files in a run directory."""

from pathlib import Path

from fecam_cli.data.splits import SPLITS

_RESULT_FILES = (
    *("results.json", "report.html"),
    *("compare.json", "compare.html"),
    *("ablate.json", "ablate.html"),
)


class RunDirectory:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.toml = root / "fecam.toml"
        self.backbone = root / "backbone.safetensors"
        self.training = root / "training.safetensors"  # the state of one that has not ended yet
        self.features = root / "features"
        self.stats = root / "stats.h5"
        self.index = root / "photos.h5"
        self.feature_cache = root / "feature-cache"
        self.uploads = root / "uploaded-photos"  # that were dropped on the page, or taken there
        self.trials = root / ".improving"  # of an `improve` that has not ended yet
        self.forgotten = root / "forgotten.json"
        self.readme = root / "README.md"  # of a bundle
        self.history = root / "undo-history"
        self.results = root / "results.json"
        self.report = root / "report.html"
        self.earlier_results = root / "earlier-results"
        self.rows = root / "compare-rows"  # the finished rows of all comparisons
        self.compare_work = root / "compare-work"  # their other bases, and unfinished trainings

    def base(self, name: str) -> "RunDirectory":
        """Return the folder of another base of a comparison. It forgets what this run forgets."""
        directory = RunDirectory(self.compare_work / name)
        directory.forgotten = self.forgotten
        return directory

    def state_of_row(self, name: str) -> Path:
        """Return the file that holds the unfinished training of a row."""
        return self.compare_work / "training" / f"{name}.safetensors"

    @property
    def all_results(self) -> list[Path]:
        """The files and folders that hold scores, or what was made only to get them."""
        files = [self.root / name for name in _RESULT_FILES]
        return [*files, self.earlier_results, self.rows, self.compare_work]

    def owns(self, path: Path) -> bool:
        """Return whether a path lies in the run directory, and is not a link out of it."""
        return path.resolve().is_relative_to(self.root.resolve())

    def is_reserved(self, path: Path) -> bool:
        """Return whether a path is a file of any run, or lies in one of this run's folders."""
        real = path.resolve()
        folders = (
            self.features,
            self.history,
            self.earlier_results,
            self.rows,
            self.compare_work,
            self.trials,
            self.feature_cache,
            self.uploads,
        )
        if any(real.is_relative_to(folder.resolve()) for folder in folders):
            return True
        if real.match("network-*.onnx") and real.with_name(self.stats.name).exists():
            return True  # the graph of a bundle
        files = (self.toml, self.backbone, self.training, self.stats, self.index, self.forgotten)
        names = {file.name for file in files} | {f"{split}.h5" for split in SPLITS}
        names |= {*_RESULT_FILES, ".lock"}
        return path.name in names or real.name in names
