"""Running a backbone's graph in ONNX Runtime, which starts in a tenth of the time of torch."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fecam_cli import machine
from fecam_cli.data.samples import Pixels
from fecam_cli.errors import FecamError
from fecam_cli.features.embedding import Encodes, Pending
from fecam_cli.features.probe import probe_image, summarize
from fecam_cli.records import Network
from fecam_cli.settings import Settings
from fecam_cli.store.features import Features

PIXELS_PER_BATCH = 8 * 224**2


def runtime_version() -> str:
    """Return the version of the installed ONNX Runtime."""
    import onnxruntime

    return str(onnxruntime.__version__)


def open_session(graph: Path | bytes, threads: int | None = None) -> Any:
    """Open an ONNX Runtime session on the CPU for a graph's file or bytes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or machine.threads(), 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # others decode
    if not machine.cpu_has("avx512_vnni", "avx_vnni"):  # its quick int8 products would overflow
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


class GraphEncoder(Encodes):
    """A network in ONNX Runtime, in float32 or int8. Threads may call it at once."""

    def __init__(self, graph: Path | bytes, network: Network, settings: Settings) -> None:
        self._session = open_session(graph, threads=1 if network.is_int8 else None)
        self.network = network if network.is_int8 else replace(network, precision="float32")
        self.feature_dim = self._session.get_outputs()[0].shape[1]
        fitting = max(1, PIXELS_PER_BATCH // network.preprocessing.size**2)
        if network.is_int8:  # each thread then runs images of its own
            fitting *= machine.threads()
        self.batch_size = settings.batch_size or fitting

    def __str__(self) -> str:
        return "cpu, in ONNX Runtime"

    def _run(self, pixels: Pixels) -> Features:
        return self._session.run(None, {"pixels": pixels})[0]

    def probe(self) -> list[float]:
        """Return the summary of this graph's features of the probe image."""
        return summarize(self._run(probe_image(self.network.preprocessing.size)))

    def begin(self, pixels: Pixels) -> Pending:
        if self.network.is_int8:  # a batch would share the scales of its activations
            threads = machine.threads() if len(pixels) > 1 else 0
            alone = machine.in_threads(self._run, pixels[:, None], threads, ahead=len(pixels))
            features = np.concatenate(list(alone))
        else:
            features = self._run(pixels)
        if not np.isfinite(features).all():
            raise FecamError("the network gives numbers that are not finite", "try other weights")
        return lambda: (features, None)
