"""The mean and the spread of each feature of some data."""

import torch
from torch import Tensor

ROWS = 1024  # after which they are taken as known


class Moments:
    def __init__(self, example: Tensor) -> None:
        """The features are on the last axis or on the second, whichever has the more unequal sizes."""
        axes = [example.dim() - 1, 1][: min(max(example.dim() - 1, 0), 2)]
        self._axis = max(axes, key=lambda axis: _unevenness(example, axis), default=None)
        self._dimensions, self._rows = example.dim(), 0
        self._sum = self._squares = torch.zeros(self._as_rows(example).shape[1], dtype=torch.float64)

    def fits(self, tensor: Tensor) -> bool:
        return tensor.dim() == self._dimensions and (self._axis is None or tensor.shape[self._axis] == len(self._sum))

    def _as_rows(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, 1) if self._axis is None else tensor.movedim(self._axis, -1).flatten(0, -2)

    def add(self, tensor: Tensor) -> None:
        if self._rows < ROWS * max(tensor.shape[1:].numel() // len(self._sum), 1) and self.fits(tensor):
            rows = self._as_rows(tensor.detach().cpu().double())
            rows = rows[rows.isfinite().all(1)]
            self._rows += len(rows)
            self._sum, self._squares = self._sum + rows.sum(0), self._squares + rows.square().sum(0)

    @property
    def means(self) -> Tensor:
        return self._sum / max(self._rows, 1)

    @property
    def spreads(self) -> Tensor:
        """0 for a feature that never changes."""
        variance = self._squares / max(self._rows, 1) - self.means.square()
        return torch.where(variance > 1e-13 * self.means.square(), variance, 0).sqrt()

    def standardise(self, tensor: Tensor) -> Tensor:
        shape = [-1 if axis == self._axis else 1 for axis in range(tensor.dim())]
        means, spreads = (each.view(shape).to(tensor) for each in (self.means, self.spreads))
        return (tensor - means) / torch.where(spreads > 0, spreads, 1)


def _unevenness(tensor: Tensor, axis: int) -> float:
    sizes = tensor.detach().float().movedim(axis, 0).flatten(1).abs().mean(1).nan_to_num(0, 0, 0)
    return float(sizes.std(correction=0) / sizes.mean().clamp(min=1e-30))
