"""A run's weights over time."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gradwhy import extras, words
from gradwhy.errors import InputError
from gradwhy.findings import ParameterStatus
from gradwhy.tape import FIGURES, Source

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

    def __init__(self, parameter: ParameterStatus, source: Source, history: "History") -> None:
        self.name = parameter.name
        self.shape = parameter.shape
        self.status = parameter.status
        self.estimated = parameter.estimated
        self._id = parameter.id
        self._source = source
        self._history = history

    @cached_property
    def _steps(self) -> list[int]:
        return self._source.kept_steps(self._id)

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
        return (copy.values() for copy in self._source.copies(self._id, steps))

    @property
    def figures(self) -> dict[str, NDArray[Any]]:
        """Arrays of one length: `step`, then each figure on the recorded steps."""
        table = self._history._tables.get(self._id, np.empty((0, 1 + len(FIGURES))))
        return {"step": table[:, 0].astype(np.int64), **{name: table[:, 1 + i] for i, name in enumerate(FIGURES)}}

    def plot(self) -> "Figure":
        extras.require("matplotlib", "plotting")
        from gradwhy.present.plot import track

        return track.draw(self)

    def __repr__(self) -> str:
        copies = f"{len(self._steps):,} copies, steps {self._steps[0]}-{self._steps[-1]}" if self.kept else "no copies"
        return f"<Track {self.name} {self.shape}: {copies}>"


class History(Mapping[str, Track]):
    """Tracks by name, as they were when this was taken from the run."""

    def __init__(self, parameters: list[ParameterStatus], source: Source, notes: list[str], thinned: bool) -> None:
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
        extras.require("pandas", "to_frame()")
        import pandas

        tables = {name: track.figures for name, track in self.items()}
        columns: dict[str, Any] = {"parameter": [name for name, table in tables.items() for _ in table["step"]]}
        for column in ("step", *FIGURES):
            columns[column] = np.concatenate([table[column] for table in tables.values()] or [np.empty(0)])
        return pandas.DataFrame(columns)

    def plot(self) -> "Figure":
        """Which layers learn, and since when."""
        extras.require("matplotlib", "plotting")
        from gradwhy.present.plot import overview

        return overview.draw(self)

    def __repr__(self) -> str:
        kept = sum(track.kept for track in self.values())
        return f"<History of {len(self)} parameters, {kept} kept in full{''.join(f'; {n}' for n in self.notes)}>"
