"""`Trainer(..., callbacks=[GradwhyCallback()])`."""

import sys
import traceback
from typing import Any

from gradwhy import errors
from gradwhy.integrations.fits import BaseCallback

errors.require("transformers", __name__)

from transformers import Trainer, TrainerCallback  # noqa: E402
from transformers.integrations import INTEGRATION_TO_CALLBACK  # noqa: E402

_LOGGERS: Any = tuple(INTEGRATION_TO_CALLBACK.values())


class GradwhyCallback(BaseCallback, TrainerCallback):
    """Watches every `train()`, sends figures to the loggers of `report_to`, and has `report` and `history`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._fits.start(state.is_world_process_zero)
        if (trainer := _calling_trainer()) is not None:
            # The public methods stand in for the private ones where a subclass or an older version has its own loop.
            self._fits.stop_if_raised_by(trainer, "_run_epoch", "_finalize_training", "training_step", "evaluate")
            self._fits.stop_if_raised_by(trainer.callback_handler, "call_event")

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        """The loggers have had `logs` by now, and adding to it would only flood the console."""
        if (figures := self._fits.new_figures()) and (trainer := _calling_trainer()) is not None:
            callbacks = trainer.callback_handler.callbacks
            for logger in [other for other in callbacks if isinstance(other, _LOGGERS)]:
                logger.on_log(args, state, control, logs=dict(figures), **kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._fits.stop()
        self._fits.show()


def _calling_trainer() -> Any:
    """No event is told which Trainer sent it."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((owner for owner in owners if isinstance(owner, Trainer)), None)
