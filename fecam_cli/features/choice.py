"""Which backbone the settings mean, as far as that is known without loading torch."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fecam_cli.records import ONNX, PAPER_VIT_ALIAS, TRAINED, Network
from fecam_cli.settings import Settings
from fecam_cli.store.checkpoint import CheckpointHeader, is_checkpoint, read_checkpoint_header

_WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".pkl", ".tar", ".onnx")


@dataclass(frozen=True)
class Choice:
    name: str | None  # none where only the file can tell
    file: Path | None = None
    recorded: Network | None = None  # what it was, if a run has used it

    @cached_property
    def checkpoint(self) -> CheckpointHeader | None:
        ours = self.name == TRAINED and self.file and self.file.exists()
        return read_checkpoint_header(self.file) if ours and self.file else None

    @cached_property
    def weights(self) -> str | None:
        """The digest of local weights, known without loading them."""
        if self.checkpoint:
            return self.checkpoint.weights
        if not (self.file and self.file.is_file()):
            return None
        total, name = hashlib.sha256(), self.file.name
        beside = (f"{name}.data", f"{name}_data") if self.name == ONNX else ()  # its tensors
        for file in filter(Path.is_file, [self.file, *map(self.file.with_name, beside)]):
            with file.open("rb") as stream:
                hashlib.file_digest(stream, lambda: total)
        return total.hexdigest()[:16]


def choose_backbone(settings: Settings, trained: Path) -> Choice:
    """The backbone that the settings name. `trained` is the file of `--backbone trained`."""
    name, file = settings.backbone, settings.checkpoint
    if name and (name.endswith(_WEIGHTS_SUFFIXES) or Path(name).is_file()):
        name, file = None, name
    if name == TRAINED:
        return Choice(TRAINED, trained)
    if file and file.lower().endswith(".onnx"):
        return Choice(ONNX, Path(file))
    if file:
        ours = Path(file).is_file() and is_checkpoint(Path(file))
        return Choice(TRAINED if ours else name, Path(file))
    return Choice(name or PAPER_VIT_ALIAS)
