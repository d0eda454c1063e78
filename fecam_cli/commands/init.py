"""`init`: write `fecam.toml`."""

import logging

from fecam_cli.errors import FecamError
from fecam_cli.run.request import Request, expanded
from fecam_cli.store.config import format_config
from fecam_cli.store.files import write_file
from fecam_cli.store.transaction import sole_writer

log = logging.getLogger(__name__)


def init(request: Request) -> None:
    path, text = request.run.config, format_config(expanded(request.flags))
    with sole_writer(request.run.root):
        if path.exists() and path.read_bytes() == text.encode():
            log.info("%s is current", path)
            return
        if path.exists() and not request.force:
            raise FecamError(f"{path} exists already: edit it, or add --force to replace it")
        write_file(path, text)
    log.info("Wrote %s. Next: `fecam run`", path)
