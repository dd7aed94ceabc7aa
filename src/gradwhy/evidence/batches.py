"""Where the training data comes from, and whether it comes again."""

from msgspec import Struct

from gradwhy.evidence.basics import Site


class Loader(Struct, omit_defaults=True):
    """A line that fetches from a `DataLoader`."""

    site: Site | None
    length: int | None
    sampler: str = ""  # its class, if it shuffles
    workers: int = 0
    batches: int = 0
    starts: int = 0
    fed: int = 0  # batches that a backward followed
    epochs: int = 0  # passes to its end, with training in them
    same_starts: int = 0  # the last passes in a row that began with the same rows
    reaches_loss: bool = False  # a batch of its was seen among a step's inputs
    twin_batches: bool = False  # its workers' first ones are the same
    twin_generator: str = ""  # one from which its workers drew the same
    replayed_generator: str = ""  # one from which a worker drew the same in the last passes
    replays: int = 0


class Seeding(Struct, omit_defaults=True):
    """A line that seeds a random generator between the steps of one model."""

    site: Site | None
    shared: bool  # the generator is a global one
    since: int  # the step
    seeds_here: bool = True  # else the line draws, and the seeding was not seen
    rounds: int = 0
    repeats: int = 0  # the last rounds in a row whose first step found the generator in the same state
    same_inputs: int = 0  # and those whose first step had the same inputs
    draws: bool = False  # training was seen to use it
    period: int = 0  # steps from one round to the next


class Batches(Struct, omit_defaults=True):
    loaders: list[Loader] = []
    seedings: list[Seeding] = []
    same_inputs: int = 0  # traced steps, if all of them had the same inputs
