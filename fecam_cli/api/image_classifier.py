"""The part of `Run` that teaches and classifies images."""

from fecam_cli.run.answers import Prediction
from fecam_cli.run.arguments import PathLike
from fecam_cli.run.changes import Added
from fecam_cli.run.images import Images
from fecam_cli.run.run import Run
from fecam_cli.settings import DEFAULT_RUN_DIR


class ImageClassifier:
    """The classifier in a run directory, which the first `add` starts.

    It answers from the run's latest classes, whoever taught them. It prints nothing, and may be
    called from several threads. Errors are `ValueError`s that name the cause and the remedy.

    The keywords mean what the flags of `fecam add` and `fecam predict` do. Those of the network and
    the method matter only to a new run, and are checked against an existing one by `add`.

    An image is a path, a binary file or its bytes, a PIL image, or a uint8 array in RGB order. The
    path of a folder stands for all the images in it.

    `run` is the `Run` behind it, which can also rename, forget, undo and more.
    """

    def __init__(
        self,
        run_dir: PathLike = DEFAULT_RUN_DIR,
        *,
        backbone: str | None = None,
        checkpoint: PathLike | None = None,
        img_size: int | None = None,
        layers: str | None = None,
        method: str | None = None,
        rank: int | None = None,
        strictness: float | None = None,
        min_confidence: float | None = None,
        device: str | None = None,
    ) -> None:
        self.run = Run(
            run_dir,
            backbone=backbone,
            checkpoint=checkpoint,
            img_size=img_size,
            layers=layers,
            method=method,
            rank=rank,
            strictness=strictness,
            min_confidence=min_confidence,
            device=device,
        )

    @property
    def classes(self) -> list[str]:
        """The names of the classes, in the order learned."""
        return self.run.classes

    def add(self, images: Images, label: str | None = None, *, adapt: bool = False) -> list[Added]:
        """Learn images of one class, or without a `label`, folders of class folders and lists.

        Returns what `fecam add --json` prints, as objects. `adapt` is for a run's first images.
        """
        return self.run.add(images, label, adapt=adapt or None).added

    def remove(self, images: Images, label: str) -> None:
        """Unlearn these images of that class."""
        self.run.remove(images, label)

    def predict(self, images: Images, top: int = 3) -> list[Prediction]:
        """Return each image's `label`, `confidence`, `unknown`, `novelty` and `top` classes."""
        return self.run.predict(images, top, skip_broken=False)  # so that the answers line up
