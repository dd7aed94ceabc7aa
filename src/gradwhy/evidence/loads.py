"""Where the weights' values came from: a checkpoint, or an initialiser."""

from msgspec import Struct

from gradwhy.evidence.basics import Site


class Renaming(Struct, omit_defaults=True):
    """The change of prefix that would make the most unused keys fit."""

    old: str
    new: str
    fits: int
    key: str  # one of them


class Mismatch(Struct, omit_defaults=True):
    """A load that left weights as they were."""

    site: Site | None
    time: int
    weights: int  # of the module that it loaded into
    keys: int  # tensors in the checkpoint
    matched: int  # weights that it filled
    unused: int  # keys that filled nothing
    missed: list[int]  # weights that neither it nor a later load has filled
    same_shape: list[int]  # those of them for which an unused key has the right shape
    landed: int = 0  # unused keys whose tensors another load has used, with no training between them
    first_matched: bool = False  # the module's first weight, which is usually on the side of its input
    key: str = ""  # an unused key, and a name that had none
    name: str = ""
    renaming: Renaming | None = None
    inside: str = ""  # the entry of the checkpoint that holds the weights, if they are one level down
    raised: bool = False
    read_at: Site | None = None  # if the keys are those of a file, of which none got as far as the load


class Reset(Struct, omit_defaults=True):
    """A model's loaded matrices and kernels that were drawn at random before anything had used them."""

    site: Site | None
    loaded_at: Site | None
    loaded: int
    parameters: list[int] = []
    first: bool = False  # the first of the loaded ones is among them
    drawn_at: Site | None = None  # inside the function that `site` calls


class Twin(Struct, omit_defaults=True):
    """A model with the shapes of one that trains. It is untrained and unchanged, feeds no loss, and still ran."""

    model: int
    trained: int
    built: Site | None
    ran_at: Site | None = None
    runs: int = 0  # traced, with training between them
    step: int = 0  # of the last
    absences: int = 0  # traced backward passes since the first, with no run before them
    switched: bool = False  # `eval()` was called on it after training had begun
    late: bool = False  # it was built after then
    same_line: bool = False  # as the trained one, so it is one more run of the same experiment
    other_evaluated: bool = False  # so was a model that may be the trained one, or a copy of it
    unused_file: Site | None = None  # a checkpoint that had been read, with no load since


class Loads(Struct, omit_defaults=True):
    any_matched: bool = False
    mismatches: list[Mismatch] = []
    resets: list[Reset] = []
    twins: list[Twin] = []
    new_heads: list[list[int]] = []  # frozen and freshly initialised last layers, on loaded ones of the same model
