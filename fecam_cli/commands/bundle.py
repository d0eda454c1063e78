"""`bundle`: a copy of the classifier with its network's graph, which needs no torch or download."""

import logging
import shutil
from pathlib import Path

from fecam_cli.errors import UsageError, counted
from fecam_cli.features.encoders import bundle_graphs
from fecam_cli.run.contents import open_stats
from fecam_cli.run.directory import Run
from fecam_cli.run.request import Request
from fecam_cli.settings import Settings
from fecam_cli.store.config import format_config
from fecam_cli.store.files import replacing
from fecam_cli.store.transaction import sole_writer

log = logging.getLogger(__name__)


def bundle(request: Request, folder: Path) -> None:
    run = request.run
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"{folder} exists already: remove it, or name a new folder")
    if run.is_reserved(folder):
        raise UsageError(f"{folder} belongs to the run: choose another name")
    open_stats(run).file.close()  # before the lock makes a run directory
    with sole_writer(run.root), open_stats(run) as stats:
        stats.classifier.verify()
        graphs = bundle_graphs(stats.header.source.network, request.places, request.settings)
        with replacing(folder.resolve()) as new:
            new.mkdir()
            for name, graph in graphs.items():
                (new / name).write_bytes(graph)
            for file in filter(Path.exists, (run.stats, run.forgotten)):
                shutil.copyfile(file, new / file.name)
            if (answers := request.settings.only("answers", "int8")) != Settings():
                Run(new).config.write_text(format_config(answers), encoding="utf-8")
            if folder.exists():
                folder.resolve().rmdir()  # Windows renames nothing onto a folder
    log.info(
        "Wrote %s: %s. Use it as the --run-dir of predict and serve, or in ImageClassifier",
        folder,
        counted(len(stats.header.class_names), "class"),
    )
