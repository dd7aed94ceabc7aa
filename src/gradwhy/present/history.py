"""A run's weights and loss over time."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gradwhy import errors
from gradwhy.errors import InputError
from gradwhy.findings import Loss, ParameterStatus, Report, ValidationLoss
from gradwhy.present import chart
from gradwhy.store import Buffer
from gradwhy.store.buffer import FIGURES
from gradwhy.text import words

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class UnknownNameError(InputError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # a KeyError would put quotes around it


def resolve(name: str, names: list[str]) -> str:
    """A full name, or an end of one that is unique."""
    found = [name] if name in names else [known for known in names if known.endswith(f".{name}")]
    if len(found) == 1:
        return found[0]
    if found:
        raise UnknownNameError(f"{name!r} is ambiguous: it ends {words.first_few(found, 6)}")
    hint = words.nearest(str(name), names) if names else "no parameter has been seen"
    raise UnknownNameError(f"no parameter is called {name!r}; {hint}")


class Track:
    """One parameter. `values[i]` is its exact value after `steps[i]` updates; `figures` needs no `keep`."""

    def __init__(self, parameter: ParameterStatus, source: Buffer, history: "History") -> None:
        self.name = parameter.name
        self.shape = parameter.shape
        self.status = parameter.status
        self.estimated = parameter.estimated
        self._parameter = parameter
        self._source = source
        self._history = history

    @cached_property
    def _steps(self) -> list[int]:
        return self._source.kept_steps(self._parameter.id)

    @property
    def kept(self) -> bool:
        return bool(self._steps)

    @property
    def steps(self) -> NDArray[np.int64]:
        if not self.kept:
            raise InputError(f"no copies of {self.name} were kept; pass keep={self.name!r} to watch(), or use --keep")
        return np.array(self._steps, np.int64)

    @cached_property
    def values(self) -> NDArray[Any]:
        stacked = None
        for index, value in enumerate(self._values_at(self.steps.tolist())):
            if stacked is None:
                stacked = self._room_for(value)
            elif value.shape != stacked.shape[1:]:
                raise InputError(f"{self.name} changed its shape at step {self._steps[index]}")
            elif value.dtype != stacked.dtype:
                stacked = stacked.astype(np.promote_types(value.dtype, stacked.dtype), copy=False)
            stacked[index] = value
        assert stacked is not None
        return stacked

    def _room_for(self, first: NDArray[Any]) -> NDArray[Any]:
        try:
            return np.empty((len(self._steps), *first.shape), first.dtype)
        except (MemoryError, ValueError):
            raise InputError(f"the {len(self._steps):,} copies of {self.name} do not fit in one array") from None

    def _values_at(self, steps: list[int]) -> Iterator[NDArray[Any]]:
        return (copy.values() for copy in self._source.copies(self._parameter.id, steps))

    @property
    def figures(self) -> dict[str, NDArray[Any]]:
        """Arrays of one length: `step`, then each figure on the recorded steps."""
        table = self._history._tables.get(self._parameter.id, np.empty((0, 1 + len(FIGURES))))
        return {"step": table[:, 0].astype(np.int64), **{name: table[:, 1 + i] for i, name in enumerate(FIGURES)}}

    def plot(self, loss: bool = True) -> "Figure":
        """Its values and figures, under the loss."""
        errors.require("matplotlib", "plotting")
        from gradwhy.present.plot import track

        return track.draw(
            self._parameter, self.figures, self._steps, self._values_at, self._history.loss._chart if loss else None
        )

    def __repr__(self) -> str:
        copies = f"{len(self._steps):,} copies, steps {self._steps[0]}-{self._steps[-1]}" if self.kept else "no copies"
        return f"<Track {self.name} {self.shape}: {copies}>"


class LossTable(Mapping[str, NDArray[Any]]):
    """Arrays of one length, by column. A row is a point of a curve: the mean loss since the point before."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._curves: list[Loss | ValidationLoss] = [*report.losses, *report.validations]

    @cached_property
    def _columns(self) -> dict[str, NDArray[Any]]:
        curves = self._curves

        def repeated(texts: list[str]) -> NDArray[np.str_]:
            return np.array([text for text, curve in zip(texts, curves, strict=True) for _ in curve.steps], np.str_)

        rates = [rate for c in curves for rate in (c.rates if isinstance(c, Loss) else [None] * len(c.steps))]
        return {
            "line": repeated(chart.names(curves)),
            "phase": repeated(["training" if isinstance(curve, Loss) else "validation" for curve in curves]),
            "step": np.array([step for curve in curves for step in curve.steps], np.int64),
            "loss": np.array([value for curve in curves for value in curve.values], np.float64),
            "learning_rate": np.array([math.nan if rate is None else rate for rate in rates], np.float64),
        }

    @cached_property
    def _chart(self) -> chart.Chart | None:
        return chart.of(self._report)

    def __getitem__(self, column: str) -> NDArray[Any]:
        if column not in self._columns:
            raise UnknownNameError(f"no column is called {column!r}; there are {', '.join(self._columns)}")
        return self._columns[column]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __bool__(self) -> bool:
        return bool(self._curves)

    def to_frame(self) -> "DataFrame":
        errors.require("pandas", "to_frame()")
        import pandas

        return pandas.DataFrame(self._columns)

    def plot(self) -> "Figure":
        """The curves and the rate, with the step at which each finding began."""
        errors.require("matplotlib", "plotting")
        from gradwhy.present.plot import loss

        return loss.draw(self._chart)

    def __repr__(self) -> str:
        if not self:
            return "<LossTable: no loss has been recorded>"
        lines = words.printable(words.first_few(chart.names(self._curves), 4))
        return f"<LossTable of {words.count(len(self['step']), 'row')} ({', '.join(self)}) from {lines}>"


class History(Mapping[str, Track]):
    """Tracks by name, as they were when this was taken from the run."""

    def __init__(
        self,
        parameters: list[ParameterStatus],
        source: Buffer,
        notes: list[str],
        thinned: bool,
        report: Report | None = None,
    ) -> None:
        self.loss = LossTable(report or Report("no-training-seen", 0))
        self.notes = notes
        self.thinned = thinned
        self._parameters = {parameter.name: parameter for parameter in parameters}
        self._source = source

    def __getitem__(self, name: str) -> Track:
        known = name if name in self._parameters else resolve(name, list(self._parameters))
        return Track(self._parameters[known], self._source, self)

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)

    @cached_property
    def _tables(self) -> dict[int, NDArray[np.float64]]:
        steps = sorted(self._source.figures().items())
        if not steps:
            return {}
        numbers = np.concatenate([figures.parameters for _, figures in steps])
        rows = np.concatenate([np.insert(figures.values, 0, step, axis=1) for step, figures in steps])
        order = np.argsort(numbers, kind="stable")
        known, starts = np.unique(numbers[order], return_index=True)
        return dict(zip(known.tolist(), np.split(rows[order], starts[1:]), strict=True))

    def to_frame(self) -> "DataFrame":
        """A row for each parameter and recorded step."""
        errors.require("pandas", "to_frame()")
        import pandas

        tables = {name: track.figures for name, track in self.items()}
        columns: dict[str, Any] = {"parameter": [name for name, table in tables.items() for _ in table["step"]]}
        for column in ("step", *FIGURES):
            columns[column] = np.concatenate([table[column] for table in tables.values()] or [np.empty(0)])
        return pandas.DataFrame(columns)

    def plot(self, loss: bool = True) -> "Figure":
        """Which layers learn, and since when, under the loss."""
        errors.require("matplotlib", "plotting")
        from gradwhy.present.plot import overview

        layers = [overview.Layer(name, track.status, track.figures) for name, track in self.items()]
        return overview.draw(layers, self.loss._chart if loss else None)

    def __repr__(self) -> str:
        kept = sum(track.kept for track in self.values())
        return f"<History of {len(self)} parameters, {kept} kept in full{''.join(f'; {n}' for n in self.notes)}>"
