"""Enlarging small images on the network's device, to the very bytes that Pillow gives."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fecam_cli.data.images import prepare
from fecam_cli.records import Preprocessing

ONE = 2**22  # Pillow's filters are whole numbers on this scale, whose sums float64 holds exactly


class Enlarge(nn.Module):
    """From bytes (N, side, side, 3) to the network's input (N, size, size, 3)."""

    filters: Tensor  # (size, side)

    def __init__(self, side: int, how: Preprocessing) -> None:
        super().__init__()
        self.side, self.how = side, how
        impulses = Image.fromarray(ONE * np.eye(side, dtype=np.int32))
        responses = impulses.resize((side, how.size), Image.Resampling[how.interpolation.upper()])
        self.register_buffer("filters", torch.from_numpy(np.array(responses) / ONE))

    def forward(self, pixels: Tensor) -> Tensor:
        planes = pixels.permute(0, 3, 1, 2).double()
        planes = (planes @ self.filters.T).add_(0.5).floor_().clamp_(0, 255)
        planes = (self.filters @ planes).add_(0.5).floor_().clamp_(0, 255)
        return planes.to(torch.uint8).permute(0, 2, 3, 1).contiguous()

    def agrees(self) -> bool:
        """Return whether this gives the bytes that the installed Pillow does, on noise."""
        probe = np.random.default_rng(0).integers(256, size=(self.side,) * 2 + (3,), dtype=np.uint8)
        (ours,) = self(torch.from_numpy(probe[None]).to(self.filters.device))
        return np.array_equal(ours.cpu().numpy(), prepare(probe, self.how))
