"""Running a backbone's graph in ONNX Runtime, which starts in a tenth of the time of torch."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fecam_cli import machine
from fecam_cli.data.samples import Pixels
from fecam_cli.errors import FecamError, first_line
from fecam_cli.records import Network, digest
from fecam_cli.settings import Settings
from fecam_cli.store.features import Features
from fecam_cli.store.files import DamagedFileError

PIXELS_PER_BATCH = 8 * 224**2


def graph_name(network: Network) -> str:
    """The name of the file with a network's graph, which no other network's has."""
    return f"network-{digest(*network.definition)}.onnx"


def open_session(graph: Path | bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = machine.threads(), 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # others decode
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


class GraphEncoder:
    """From bytes (N, size, size, 3) to features, in float32. Threads may call it at once."""

    def __init__(self, file: Path, network: Network, settings: Settings) -> None:
        try:
            self._session = open_session(file)
        except ImportError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise DamagedFileError(file, first_line(error)) from error
        self.network = replace(network, precision="float32")
        self.feature_dim: int = self._session.get_outputs()[0].shape[1]
        fitting = max(1, PIXELS_PER_BATCH // network.preprocessing.size**2)
        self.batch_size = settings.batch_size or fitting

    def __call__(self, pixels: Pixels) -> Features:
        (features,) = self._session.run(None, {"pixels": pixels})
        if not np.isfinite(features).all():
            raise FecamError("the backbone gives features that are not finite: try other weights")
        return features
