"""What each observer's package hands over, and the two ways in which observing begins."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from gradwhy.evidence.trials import Change
from gradwhy.observe.explain import first_update
from gradwhy.observe.explain.shares import Explainer
from gradwhy.observe.observer import BaseObserver
from gradwhy.observe.recording.recorder import Recorder

C = TypeVar("C", bound=BaseObserver)


@dataclass(frozen=True)
class Framework(Generic[C]):
    new_observer: Callable[[Recorder], C]
    hooks: Sequence[Callable[[C], None]]  # each attaches the observer to some places, in a way that it can undo
    adopt_existing: Callable[[C], None]
    new_explainer: Callable[[tuple[str, ...]], Explainer]
    begin_trial: Callable[[C, Change], None]

    def observe(self, recorder: Recorder) -> C:
        """From the import of the framework on, when nothing has been built yet."""
        observer = self.new_observer(recorder)
        if recorder.options.explain:  # first, so that the observer has counted the steps when a backward gets to it
            first_update.attach(observer, self.new_explainer(()))
        self._attach(observer)
        return observer

    def join(self, observer: C) -> None:
        """In the middle of a program, for the first time or again."""
        self._attach(observer)
        observer.guard.run(self.adopt_existing, observer)

    def _attach(self, observer: C) -> None:
        try:
            for install in self.hooks:
                install(observer)
            observer.start()
        except BaseException:
            observer.stop()
            raise
