"""What the pictures share."""

import io
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator
from numpy.typing import NDArray

from gradwhy.text import words

RED = "#d6174b"
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}

Array = NDArray[Any]


class Picture(Figure):
    def _repr_png_(self) -> bytes:
        """IPython learns to show figures only once pyplot has drawn one."""
        return png(self, 100)


def blank(text: str) -> Figure:
    figure = Picture(figsize=(6, 0.8))
    figure.text(0.5, 0.5, text, ha="center", va="center")
    return figure


def png(figure: Figure, dpi: int) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def step_axis(ax: Axes) -> None:
    ax.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda step, _: f"{round(step):,}"))
    ax.tick_params(axis="both" if ax.get_frame_on() else "x", labelsize=8)
    ax.set_xlabel("step", fontsize=8, labelpad=1)


def short(name: str, limit: int) -> str:
    name = words.printable(name)
    return name if len(name) <= limit else f"{name[: limit // 4]}…{name[limit // 4 + 1 - limit :]}"
