"""Changing the files of a run: in transactions, and as steps that `undo` can take back."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from fecam_cli.classifier.backend import NUMPY, Backend
from fecam_cli.classifier.held_out import ClassSamples
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.records import name_digest
from fecam_cli.run.directory import RunDirectory
from fecam_cli.run.files import RunFiles
from fecam_cli.run.history import History
from fecam_cli.run.indexing import all_fingerprints, calibration_samples
from fecam_cli.store.files import explained_writing, replacing
from fecam_cli.store.forgotten import read_forgotten
from fecam_cli.store.photo_index import IndexHeader, PhotoIndex, write_index
from fecam_cli.store.stats import StatsHeader, write_stats
from fecam_cli.store.transaction import Transaction


@dataclass(frozen=True)
class Undoable:
    """What `undo` needs to take back a change. It always restores the classifier and its index."""

    description: str  # completes "takes back …"
    also_restores: Sequence[Path] = ()
    also_removes: Sequence[Path] = ()  # files that were written for this change before it began


class Writer:
    """Makes the changes of one call, or of one `Run.edit` block. They are one step for `undo`.

    The caller must be the run's `sole_writer` while a change is made.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.step: str | None = None  # the description of the step, once the history has it
        self.has_committed = False
        self._transaction: Transaction | None = None
        self._undoables: list[Undoable] = []  # of the open transaction
        self._marks: set[str] = set()  # see `HistoryStep.marks`
        self._needs_whole_history = False  # it has the only copy of the classifier's network
        self._is_grouping = False

    def latest(self, path: Path) -> Path:
        """Return where the newest version of a file is, which may not be committed yet."""
        return self._transaction.latest(path) if self._transaction else path

    @contextmanager
    def changing(self, files: RunFiles, undoable: Undoable | None = None) -> Iterator[Transaction]:
        """Yield a transaction. It is committed as the block ends, or as `grouping` ends.

        `files` are closed then, since Windows replaces no file that is open.
        """
        self._transaction = self._transaction or Transaction(self.directory.root)
        try:
            with explained_writing(self.directory.root):
                yield self._transaction
            files.close()
            self._marks.update(files.stats.added.values() if files.stats else ())
            if undoable:
                self._undoables.append(undoable)
                self._needs_whole_history |= files.backbone_is_in_history
            if not self._is_grouping:
                self._commit()
        finally:
            if not self._is_grouping:
                self._end_transaction()

    @contextmanager
    def grouping(self, description: str | None = None) -> Iterator[None]:
        """Make all changes of the block one transaction, which an error in the block discards.

        A block inside another is only a part of the outer one.
        """
        if self._is_grouping:
            yield
            return
        self._is_grouping = True
        try:
            yield
            self._commit(description)
        finally:
            self._is_grouping = False
            self._end_transaction()

    def write_classifier(
        self,
        files: RunFiles,
        header: StatsHeader,
        classifier: IncrementalClassifier,
        backend: Backend = NUMPY,
        only_grew: bool = False,
        index: PhotoIndex | None = None,
        samples: Mapping[str, ClassSamples] | None = None,
    ) -> StatsHeader:
        """Write `stats.h5`, within `changing`, and close `files`. Returns the header as written.

        `index` takes the place of the run's, and keeps only the classifier's photos. The confidence
        is fitted on those, and on any other `samples`, unless the change is a small one.

        A classifier that `only_grew` is written as a copy of the old file with some records
        replaced. That is quick, but leaves traces of those records.
        """
        assert self._transaction is not None
        staged = self._transaction.stage(self.directory.stats)
        draft = staged.with_suffix(".draft")  # the classifier may be reading from `staged`
        base = files.stats_file if only_grew else None
        index = files.index if index is None else index
        if header.relabelled:
            present = set(all_fingerprints(classifier).tolist()).intersection(header.relabelled)
            header = replace(header, relabelled=sorted(present))
        if not classifier.keeps_prior:
            samples = calibration_samples(classifier, index) | dict(samples or {})
        try:
            header = write_stats(draft, header, classifier, backend, base, samples)
            self._write_index(files, header, index, classifier)
            files.close()
            draft.replace(staged)
        except Exception:
            draft.unlink(missing_ok=True)
            raise
        self._marks.update(header.added.values())
        return header

    def _write_index(
        self,
        files: RunFiles,
        header: StatsHeader,
        index: PhotoIndex,
        classifier: IncrementalClassifier,
    ) -> None:
        """Make `photos.h5` hold the rows of `index` for a classifier's photos, or remove it."""
        assert self._transaction is not None
        rows, network = index.rows(all_fingerprints(classifier)), header.source.network
        staged = self._transaction.stage(self.directory.index)
        if network and header.keeps_index and len(rows):
            erased = read_forgotten(self.latest(self.directory.forgotten)).erased
            gone = set(erased).difference(map(name_digest, classifier.names))
            with replacing(staged) as draft:
                write_index(draft, IndexHeader(network=network), index.take(rows).hiding(gone))
        else:
            staged.unlink(missing_ok=True)
            self._transaction.remove(self.directory.index)

    def _commit(self, description: str | None = None) -> None:
        """Commit the open transaction. The first undoable one makes the step that covers all."""
        change, undoables = self._transaction, self._undoables
        if change is None or not (change.has_changes or undoables):
            return
        if undoables and self.step is None:
            self.step = description or ", and ".join(each.description for each in undoables)
            restored = [self.directory.stats, self.directory.index]
            restored += [path for each in undoables for path in each.also_restores]
            removed = [path for each in undoables for path in each.also_removes]
            history = History(self.directory.history)
            with explained_writing(self.directory.root):
                history.record(change, self.step, sorted(self._marks), restored, removed)
                if not self._needs_whole_history:
                    history.drop_oldest(change, restored)
        change.commit()

    def _end_transaction(self) -> None:
        if self._transaction:
            self.has_committed |= self._transaction.is_committed
            self._transaction.discard()
        self._transaction, self._undoables = None, []
