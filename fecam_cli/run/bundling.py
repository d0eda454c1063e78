"""`bundle`: a copy of the classifier with its network's graph, which needs no torch or download."""

import shutil
from pathlib import Path

from fecam_cli.errors import UsageError
from fecam_cli.features.encoders import bundle_graphs
from fecam_cli.features.loading import require_network
from fecam_cli.run.bundle_program import write_program
from fecam_cli.run.bundle_readme import readme
from fecam_cli.run.context import Context
from fecam_cli.run.directory import RunDirectory
from fecam_cli.run.networks import places
from fecam_cli.run.small_changes import with_all_classes_fitted
from fecam_cli.settings import Settings
from fecam_cli.store.config import format_config
from fecam_cli.store.files import replacing


def bundle(context: Context, folder: Path) -> None:
    """Write the bundle into a folder that is new or empty."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"{folder} exists already", "name a new folder")
    if context.directory.is_reserved(folder):
        raise UsageError(f"{folder} belongs to the run", "choose another name")
    with with_all_classes_fitted(context) as fitted:
        _write_bundle(fitted, folder)


def _write_bundle(context: Context, folder: Path) -> None:
    directory, stats = context.directory, context.files.require_stats()
    stats.classifier.verify()
    graphs = bundle_graphs(stats.header.source.network, places(context), context.asked)
    about = readme(context.files, require_network(stats.header.source.network))

    # The classifier keeps a setting from fecam.toml only while that line is there.
    from_toml = Settings.recorded({k: stats.header.given.get(k) for k in stats.header.from_file})
    lines = context.asked.only("answers", "int8").over(from_toml.only("classifier"))
    with replacing(folder.resolve()) as new:
        new.mkdir()
        for name, graph in graphs.items():
            (new / name).write_bytes(graph)
        for file in filter(Path.exists, (directory.stats, directory.forgotten)):
            shutil.copyfile(file, new / file.name)
        write_program(new)
        RunDirectory(new).readme.write_bytes(about.encode())
        if lines.given():
            RunDirectory(new).toml.write_text(format_config(lines), encoding="utf-8")
        if folder.exists():
            folder.resolve().rmdir()  # Windows renames nothing onto a folder
