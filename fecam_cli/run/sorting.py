"""`sort`: copying a heap of photos into folders for classes, new groups and the unsure."""

import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from natsort import natsorted

from fecam_cli import interrupts, machine, progress
from fecam_cli.classifier.heap_map import HeapMap
from fecam_cli.data.heaps import photos_in
from fecam_cli.data.images import open_image
from fecam_cli.data.samples import Sample, Samples
from fecam_cli.data.sorted_folders import (
    LIST,
    SHEET,
    UNSURE,
    awaits_a_name,
    new_group_folder,
)
from fecam_cli.errors import UsageError
from fecam_cli.features.embedding import workers
from fecam_cli.report.contact_sheet import Picture, Section, render_sheet, rows_to_show
from fecam_cli.report.gallery import SIDE, thumbnail
from fecam_cli.run.answers import judge_for
from fecam_cli.run.context import Context
from fecam_cli.run.embedder import Embedder
from fecam_cli.run.indexing import index_of
from fecam_cli.run.moving import owners_of
from fecam_cli.run.networks import LoadedEncoders
from fecam_cli.run.photo_network import heap_embedder
from fecam_cli.run.placing import Placement, Verdict, as_csv, place, verdicts_on
from fecam_cli.store.files import clear_leftovers, explained_writing, remove, temporary_name


@dataclass(frozen=True, kw_only=True)
class Sorting:
    """What `sort` did. These fields are the keys of `sort --json`."""

    into: str
    classes: dict[str, int]  # how many photos each taught class got, if any
    new: dict[str, int]  # and each new group, by its folder
    unsure: int
    list_file: str
    contact_sheet: str
    photos: list[Placement]  # within a folder, the best fitting come first


def _check_destination(context: Context, into: Path) -> None:
    if context.directory.is_reserved(into) or into.resolve() == context.directory.root.resolve():
        raise UsageError(f"{into} belongs to the run", "choose another folder for --into")
    if into.is_dir():
        clear_leftovers(into, "sorting")
    # Among earlier copies, a photo could end up in two classes.
    if into.exists() and not (into.is_dir() and not any(into.iterdir())):
        raise UsageError(f"{into} exists already", "name a new or an empty folder with --into")


def sort(
    context: Context, encoders: LoadedEncoders, heaps: Sequence[Path], into: Path, link: bool
) -> Sorting:
    """Copy or link each photo into a folder that is new or empty. The photos stay as they are."""
    _check_destination(context, into)
    listed = Samples.of([Sample("", path, "") for path in photos_in(heaps, context.directory.root)])
    embedder = heap_embedder(context, encoders, listed)
    photos = _judged(context, embedder, listed)
    placements = place(photos)
    sources = [path for path, _ in photos]
    sheet = _contact_sheet(embedder, into, sources, placements)
    _check_destination(context, into)  # reading may have taken hours
    _write(into, sources, placements, sheet, link)

    filed = Counter(str(each.label) for each in placements if not awaits_a_name(each.folder))
    groups = Counter(verdict.group for _, verdict in photos if verdict.group)
    return Sorting(
        into=str(into),
        classes=dict(sorted(filed.items())),
        new={new_group_folder(number): size for number, size in sorted(groups.items())},
        unsure=sum(each.folder == UNSURE for each in placements),
        list_file=str(into / LIST),
        contact_sheet=str(into / SHEET),
        photos=placements,
    )


def _judged(context: Context, embedder: Embedder, listed: Samples) -> list[tuple[Path, Verdict]]:
    """Return each readable photo with its verdict, the best fitting first."""
    found, features = embedder.samples(listed)
    everything = index_of(found, features)
    distinct = everything.take(everything.rows(everything.fingerprints))
    stats = context.files.stats_file
    classifier = stats.classifier if stats else None
    verdicts = verdicts_on(
        distinct,
        HeapMap.of(distinct.features, classifier),
        owners_of(classifier) if classifier else {},
        classifier,
        judge_for(context, stats.header, stats.classifier) if stats else None,
    )
    pairs = zip(found.images_of(), np.asarray(found.fingerprints).tolist(), strict=True)
    photos = [(Path(str(path)), verdicts[fingerprint]) for path, fingerprint in pairs]
    return sorted(photos, key=lambda photo: -photo[1].rank)


def _contact_sheet(
    embedder: Embedder, into: Path, sources: Sequence[Path], placements: Sequence[Placement]
) -> str:
    by_folder: dict[str, list[int]] = {}
    for row, each in enumerate(placements):
        by_folder.setdefault(each.folder, []).append(row)

    def picture(row: int) -> Picture:
        own = placements[row]
        image = open_image(sources[row], embedder.encoder.network.preprocessing.levels, side=SIDE)
        return Picture(thumbnail(image), Path(own.sorted_as).name, own.label, own.confidence)

    new, unsure, classes = list[Section](), list[Section](), list[Section]()
    for folder, rows in natsorted(by_folder.items()):
        shown = [rows[k] for k in rows_to_show(len(rows), len(by_folder))]
        pictures = list(machine.in_threads(picture, shown, workers(embedder.settings)))
        kind = unsure if folder == UNSURE else new if awaits_a_name(folder) else classes
        kind.append(Section(folder, len(rows), pictures))
    return render_sheet(into.resolve().name, new, unsure, classes)


def _write(
    into: Path, sources: Sequence[Path], placements: Sequence[Placement], sheet: str, link: bool
) -> None:
    """Fill a hidden folder within `into`, and then move its contents up."""
    draft, is_new = temporary_name(into / "sorting"), not into.exists()
    with explained_writing(into), progress.track("Sorting", len(sources), "photos") as advance:
        try:
            for source, placement in zip(sources, placements, strict=True):
                target = draft / placement.sorted_as
                target.parent.mkdir(parents=True, exist_ok=True)
                if link:
                    target.symlink_to(source.resolve())
                else:
                    shutil.copy2(source, target)
                advance(1)
            (draft / LIST).write_text(as_csv(placements), encoding="utf-8")
            (draft / SHEET).write_text(sheet, encoding="utf-8")
        except BaseException:
            with suppress(OSError):
                remove(draft)
                if is_new:
                    into.rmdir()
            raise
        with interrupts.deferred():
            for entry in list(draft.iterdir()):
                entry.rename(into / entry.name)
            draft.rmdir()
