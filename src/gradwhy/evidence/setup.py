"""What a run was: which script, when and on what, and whether its process is still there."""

from msgspec import Struct

from gradwhy.evidence.basics import Site


class Setup(Struct, omit_defaults=True):
    """It holds no argument and no variable of the environment."""

    script: str = ""
    began: float = 0.0  # in seconds since 1970
    versions: dict[str, str] = {}  # of Python, and of the installed packages that had been imported
    devices: list[str] = []


class Heartbeat(Struct, frozen=True, omit_defaults=True):
    machine: str  # a digest, which is the same wherever this process id means this process
    process: int
    time: float
    shows_bar: bool = False  # of tqdm's


class Input(Struct, omit_defaults=True):
    """Data that a layer was given in the first steps. Its figures are from a sample of each batch."""

    site: Site | None
    shape: tuple[int, ...]
    dtype: str
    mean: float
    spread: float
    batches: int = 1
