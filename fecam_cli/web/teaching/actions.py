"""What a person can do on the page. Each action is a job that calls one method of `Run`."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from fecam_cli.errors import FecamError, counted, some
from fecam_cli.run.answers import file_version
from fecam_cli.run.class_names import class_to_teach, existing_class
from fecam_cli.run.moving import Outside, Target
from fecam_cli.web.teaching.heap import Origin, Photo
from fecam_cli.web.teaching.jobs import Job
from fecam_cli.web.teaching.workbench import Workbench

_NOTHING = "There was nothing to change."


class _Packed(NamedTuple):
    folder: TemporaryDirectory[str]
    stats_version: object


class Actions:
    """Each method returns the id of its job, or raises why the job cannot begin."""

    def __init__(self, bench: Workbench) -> None:
        self._bench, self._run = bench, bench.run
        self._packed: _Packed | None = None  # a bundle that waits for its download

    def close(self) -> None:
        self._drop_bundle()

    def assign(self, classes: dict[str, list[str]], none: list[str], remove: list[str]) -> int:
        """Teach the photos with these ids, take them as counter-examples, or unlearn them."""
        names = [each.name for each in self._bench.board.classes]
        if none and not (names or classes):
            raise FecamError("there is no class yet to differ from", "first name one")
        wishes: dict[str, Target] = dict.fromkeys(none, Outside.NO_CLASS)
        wishes |= dict.fromkeys(remove, Outside.UNTAUGHT)
        for typed, ids in classes.items():
            wishes |= dict.fromkeys(ids, class_to_teach(typed, names))
        if not wishes:
            raise FecamError("no photo is selected", "first select some")
        paths: dict[Target, list[Path]] = {}
        for photo_id, target in wishes.items():
            paths.setdefault(target, []).append(self.photo(photo_id).path)
        from_elsewhere = sum(self.photo(each).origin is Origin.INDEX for each in remove)

        def work() -> str:
            change = self._run.assign(
                {name: own for name, own in paths.items() if isinstance(name, str)},
                none=paths.get(Outside.NO_CLASS, []),
                remove=paths.get(Outside.UNTAUGHT, []),
                **self._bench.network_settings(),
            )
            return _assigned(paths, from_elsewhere) if change else _NOTHING

        return self._submit(Job(kind="assign", title="Saving", work=work, wishes=wishes))

    def rename(self, old: str, new: str, merge: bool) -> int:
        """Rename a class. Only with `merge` may another have that name already."""

        def work() -> str:
            change = self._run.rename(old, new, force=merge)
            return f"Saved {change.description}." if change else _NOTHING

        return self._submit(Job(kind="rename", title="Renaming", work=work))

    def remove(self, name: str) -> int:
        def work() -> str:
            return f"Saved {self._run.remove_class(name).description}."

        return self._submit(Job(kind="remove", title="Removing", work=work))

    def forget(self, name: str) -> int:
        existing_class(name, [each.name for each in self._bench.board.classes])

        def work() -> str:
            self._drop_bundle()
            self._run.forget(name)
            return f"Forgot '{name}'."

        return self._submit(Job(kind="forget", title="Forgetting", work=work))

    def undo(self) -> int:
        meant = [job for job in self._bench.jobs.open if job.kind == "assign"][-1:]

        def work() -> str:
            outcome = meant[0].outcome if meant else None
            if outcome and (not outcome.is_done or outcome.text == _NOTHING):
                return "The last step changed nothing, so there is nothing to take back."
            return f"Took back {self._run.undo().description}."

        return self._submit(Job(kind="undo", title="Undoing", work=work))

    def redo(self) -> int:
        def work() -> str:
            return f"Brought back {self._run.redo().description}."

        return self._submit(Job(kind="redo", title="Redoing", work=work))

    def improve(self, minutes: float) -> int:
        def work() -> str:
            at_hand = [each.path for each in self._bench.heap.now.photos.values()]  # or moved here
            found = self._run.improve(at_hand, minutes=minutes)
            more = " With more time, it would try more." if found.out_of_time else ""
            if not found:
                others = counted(sum(not each.reason for each in found.tried[1:]), "other network")
                return f"It tried {others}, and the classifier's own stays the best.{more}"
            if found.before is None:
                return f"Saved {found.description}."
            return (
                f"The network is now {found.network}. In the test, it is right on "
                f"{found.after:.1f}% where the old one had {found.before:.1f}%. The choice also "
                f"goes by how sure each is of the right class.{more}"
            )

        return self._submit(Job(kind="improve", title="Improving", work=work))

    def stop(self) -> int:
        """Stop `improve`, which keeps its finished work."""
        for job in self._bench.jobs.open:
            job.is_to_stop = job.kind == "improve"
        return 0

    def bundle(self) -> int:
        def work() -> str:
            self._drop_bundle()
            folder, version = TemporaryDirectory(prefix="fecam-bundle-"), self._stats_version()
            classes = self._run.bundle(Path(folder.name, "classifier")).classes
            self._packed = _Packed(folder, version)
            return f"The classifier is packed, with {counted(len(classes), 'class')}."

        return self._submit(Job(kind="bundle", title="Packing the classifier", work=work))

    def take_bundle(self) -> TemporaryDirectory[str]:
        """Give away the folder of the bundle that was packed, if the run still has its classes."""
        if self._packed is None or self._packed.stats_version != self._stats_version():
            self._drop_bundle()
            raise FecamError("the present classifier is not packed", "ask for it on the page")
        packed, self._packed = self._packed, None
        return packed.folder

    def photo(self, photo_id: str) -> Photo:
        photo = self._bench.heap.now.photos.get(photo_id)
        if photo is None:
            raise FecamError("a photo has changed or is gone", "choose the photos again")
        return photo

    def _submit(self, job: Job) -> int:
        """Queue a job, unless the board that it was chosen on is about to be outdated."""
        for earlier in self._bench.jobs.open:
            is_harmless = earlier.kind in ("assign", "bundle")
            if not (is_harmless or {earlier.kind, job.kind} <= {"undo", "redo"}):
                raise FecamError(f"fecam is busy {earlier.title.lower()}", "try again after that")
        return self._bench.jobs.submit(job)

    def _stats_version(self) -> object:
        return file_version(self._bench.directory.stats)

    def _drop_bundle(self) -> None:
        packed, self._packed = self._packed, None
        if packed:
            packed.folder.cleanup()


def _assigned(paths: Mapping[Target, list[Path]], from_elsewhere: int) -> str:
    photos = counted(sum(map(len, paths.values())), "photo")
    if classes := [target for target in paths if isinstance(target, str)]:
        return f"Taught {photos} as {some(classes, 3)}."
    if Outside.NO_CLASS in paths:
        return f"Marked {photos} as of no class."
    gone = f" {from_elsewhere:,} came from another folder, which this page does not show."
    return f"Took out {photos}.{gone if from_elsewhere else ''}"
