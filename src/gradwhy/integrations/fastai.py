"""`Learner(..., cbs=GradwhyCallback())`, or `learn.fit(1, cbs=GradwhyCallback())`."""

import sys
import traceback
from typing import Any

from gradwhy import errors
from gradwhy.integrations.fits import BaseCallback

errors.require("fastai", __name__)

from fastai.callback import core  # noqa: E402
from fastai.torch_core import rank_distrib  # noqa: E402

_CONTROL_FLOW = tuple(kind for name, kind in vars(core).items() if name.startswith("Cancel"))


class GradwhyCallback(BaseCallback, core.Callback):
    """Watches every fit, and leaves `learn.gradwhy.report` and `learn.gradwhy.history`."""

    order = 100  # the report comes after the table of metrics
    name = "gradwhy_callback"  # `fit(cbs=)` deletes the attribute of this name when it ends

    def after_create(self) -> None:
        self.learn.gradwhy = self

    def before_fit(self) -> None:
        if not _is_fit():
            return
        earlier = getattr(self.learn, "gradwhy", None)
        if isinstance(earlier, GradwhyCallback) and earlier._fits.settings == self._fits.settings:
            self._fits = earlier._fits
        self.learn.gradwhy = self
        self._fits.start(first_rank=not rank_distrib())
        self._fits.stop_if_raised_by(self.learn, "_do_epoch", "_call_one", unless=_CONTROL_FLOW)

    def after_fit(self) -> None:
        if self._fits.running and _is_fit():
            self._fits.stop()
            if not hasattr(self.learn, "lr_finder"):
                self._fits.show()

    def __reduce__(self) -> tuple[Any, ...]:
        """A callback that does nothing, so that an exported learner loads where gradwhy is not installed."""
        return core.Callback, ()


def _is_fit() -> bool:
    """`predict`, `get_preds` and `validate` send the events of a fit too, from `with learn:`."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((name for name in callers if name in ("fit", "__enter__", "__exit__")), "fit") == "fit"
