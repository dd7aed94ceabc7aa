"""`Trainer(callbacks=[GradwhyCallback()])`, with `lightning` or `pytorch_lightning`."""

import importlib
import importlib.util
from typing import Any

from gradwhy import errors
from gradwhy.integrations.fits import BaseCallback

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_INSTALLED = [module for package, module in _PACKAGES.items() if importlib.util.find_spec(package)]
if not _INSTALLED:
    errors.require("lightning", __name__)

# Each package's Trainer refuses the other's callbacks, and installing `lightning` brings both.
_Callback: Any = type("_Callback", tuple(importlib.import_module(module).Callback for module in _INSTALLED), {})


class GradwhyCallback(BaseCallback, _Callback):
    """Watches every fit, sends figures to the trainer's loggers, and has `report` and `history`."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":  # before `configure_optimizers`, so that its lines are seen to run
            self._fits.start(trainer.is_global_zero)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        # Lightning's own monitors ask the same: no public name gives the step that its loggers count by.
        if trainer.loggers and trainer._logger_connector.should_update_logs:
            if not trainer.fit_loop._should_accumulate() and (figures := self._fits.new_figures()):
                for logger in trainer.loggers:
                    logger.log_metrics(figures, step=trainer.fit_loop.epoch_loop._batches_that_stepped)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._fits.stop()  # before the model is moved off its device

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._fits.stop()
        self._fits.show()  # the progress bar has closed by now

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._fits.stop(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":  # the only event that follows a Tuner's search
            self._fits.stop()
