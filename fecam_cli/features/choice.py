"""Which backbone the settings mean, as far as that is known without loading torch."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fecam_cli.records import PAPER_VIT_ALIAS, TRAINED
from fecam_cli.settings import Settings
from fecam_cli.store.checkpoint import CheckpointHeader, is_checkpoint, read_checkpoint_header

_WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


@dataclass(frozen=True)
class Choice:
    name: str | None  # none where only the file can tell
    file: Path | None = None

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
        with self.file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def choose_backbone(settings: Settings, trained: Path) -> Choice:
    """The backbone that the settings name. `trained` is the file of `--backbone trained`."""
    name, file = settings.backbone, settings.checkpoint
    if name and (name.endswith(_WEIGHTS_SUFFIXES) or Path(name).is_file()):
        name, file = None, name
    if name == TRAINED:
        return Choice(TRAINED, trained)
    if file:
        ours = Path(file).is_file() and is_checkpoint(Path(file))
        return Choice(TRAINED if ours else name, Path(file))
    return Choice(name or PAPER_VIT_ALIAS)
