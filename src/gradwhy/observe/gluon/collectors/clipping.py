"""Gluon's function that clips gradients."""

from typing import Any

from mxnet import gluon

from gradwhy.observe.collectors.clipping import ClippingCollector
from gradwhy.observe.gluon import variables
from gradwhy.observe.gluon.arrays import arrays_in
from gradwhy.observe.hooks.patches import argument


class GluonClipping(ClippingCollector):
    def install(self) -> None:
        self._loop.guard.wrap(gluon.utils, "clip_global_norm", self._clipping)

    def _clipping(self, *args: Any, **kwargs: Any) -> None:
        if isinstance(given := argument(args, kwargs, 0, "arrays"), list | tuple):
            self.note([variables.find_by_gradient(array) or array for array in arrays_in(given)])
