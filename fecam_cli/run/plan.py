"""The plan: the state of each stage, the reason, and the command that mends it.

`status` prints it, `run` carries it out, a single stage asks it about itself, and errors take their
advice from it. So they cannot disagree.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from fecam_cli.errors import FecamError
from fecam_cli.features.loading import WeightsMissingError
from fecam_cli.run.contents import Contents
from fecam_cli.run.request import Request
from fecam_cli.run.stages.evaluate import Evaluate
from fecam_cli.run.stages.extract import Extract
from fecam_cli.run.stages.fit import Fit
from fecam_cli.run.stages.train_base import TrainBase
from fecam_cli.store.files import DamagedFileError
from fecam_cli.store.transaction import settle, sole_writer


class Plan:
    """A stage is judged only when it is asked about, so `fit` lists no images."""

    def __init__(self, request: Request, held: Contents) -> None:
        self.request, self.held = request, held
        self.train_base, self.extract = TrainBase(self), Extract(self)
        self.fit, self.evaluate = Fit(self), Evaluate(self)
        self.stages = (self.train_base, self.extract, self.fit, self.evaluate)

    @property
    def next(self) -> str | None:
        """The first command that mends a stage and can run now."""
        ready = (s.command for s in self.stages if not s.verdict.waits)
        return next(filter(None, ready), None)


@contextmanager
def plan(request: Request) -> Iterator[Plan]:
    """The plan for the run as it is now. Its files stay open until the block ends."""
    with Contents(request) as held:
        yield Plan(request, held)


@contextmanager
def plan_to_write(request: Request, needs: Callable[[Plan], object] = id) -> Iterator[Plan]:
    """The plan, once no other command is writing to the run.

    If there is no run directory yet, `needs` may raise before an empty one is made.
    """
    if not request.run.root.exists():
        with plan(request) as blank:
            needs(blank)
    with sole_writer(request.run.root), plan(request) as current:
        yield current


def remedy(request: Request, error: DamagedFileError) -> str:
    """What to do about a damaged file."""
    run, path, command = request.run, error.path.resolve(), None
    if path == run.forgotten.resolve():
        return "restore it from a copy. Without it, the forgotten classes can return from the data"
    forced = Request(run, request.flags.only("features"), force=True)
    with suppress(FecamError), plan(forced) as mending:
        outputs = {stage.output: stage for stage in mending.stages[::-1]}
        for output, stage in ({run.training: mending.train_base} | outputs).items():
            if path.is_relative_to(output.resolve()):
                command = stage.repair(error)
                break
    return "restore it from a copy" + (
        f", or mend it with {command}" if command else ", or remove it"
    )


@contextmanager
def recovering(request: Request) -> Iterator[None]:
    """Around any command: complete a killed writer's change first, and advise on any damage."""
    try:
        settle(request.run.root)
        yield
    except WeightsMissingError as error:
        with Contents(request) as held:
            if not held.backbone_is_in_history:
                raise
        raise FecamError(
            "the backbone was retrained since this classifier was made: go back with "
            "`fecam undo`, or go on with `fecam run`"
        ) from error
    except DamagedFileError as error:
        raise FecamError(f"{error}: {remedy(request, error)}") from error
