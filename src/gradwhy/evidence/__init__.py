"""What an observer saw in one process: plain records with no tensor in them and no judgement.

*Time* counts backward passes, and optimizer steps that came without one. *Step* counts updates, and is what users see.
Every record is bounded, so evidence does not grow with the length of a run. New fields need a default.
A collector's topic is None until that collector is there, so that "not observed" never reads as "did not happen".
"""

from typing import Literal

from msgspec import Struct, field

from gradwhy.evidence.basics import STORED_NAMES
from gradwhy.evidence.basics import Mark as Mark
from gradwhy.evidence.basics import Ratio as Ratio
from gradwhy.evidence.basics import Site as Site
from gradwhy.evidence.basics import Streak as Streak
from gradwhy.evidence.batches import Batches, Loader
from gradwhy.evidence.gradients import ConstantTerm, Forward, Masking, StaleCast
from gradwhy.evidence.loads import Loads
from gradwhy.evidence.losses import Curve, Objective, Validation
from gradwhy.evidence.modes import Modes
from gradwhy.evidence.schedules import Scheduler, Schedules
from gradwhy.evidence.setup import Heartbeat, Input, Setup
from gradwhy.evidence.structure import Structure
from gradwhy.evidence.trials import Trial

BlockerKind = Literal["cut", "disabled", "discrete", "zero", "shrunk", "dropped"]


class Blocker(Struct, omit_defaults=True):
    """Something between a parameter and the loss. It is no fault unless the parameter also has a symptom."""

    kind: BlockerKind
    op: str
    site: Site | None
    related: list[Mark] = []
    exact: bool = True  # False if the value was lost from sight on its way to the loss
    is_last: bool = False  # no other stop lies between it and the loss
    direct: bool = True  # the loss was worked out from its value just now, and not from a choice made with it
    rival: Site | None = None  # another line that stops the same gradient, and is as likely a cause
    detail: str = ""  # an argument of the op
    operand: float | None = None  # the mean of what the op was given
    flat: bool = False  # the op's derivative is zero whatever its input
    arrives: float = 0.0  # largest gradient that enters the op, and that leaves it
    leaves: float = 0.0
    zero_operand: int | None = None  # an all-zero parameter that the op multiplies by
    node: str = ""  # in a stored graph that has no source lines
    seen: int = 0
    before_step: int = 0  # times it was in the last backward before the parameter's own optimizer stepped
    time: int = 0


class Attempt(Struct, frozen=True):
    """An assignment that looks like a freeze or an unfreeze and does nothing."""

    attribute: str
    value: bool  # whether it asks for training
    target: Literal["module", "parameter", "alias", "dict"]  # the last is Gluon's ParameterDict
    site: Site | None


# How the framework knows a weight. All but the first two are unknown to the model that uses them.
Registration = Literal[
    "registered", "free", "container", "tensor", "converted", "temporary", "random", "redrawn", "unlisted"
]


class Parameter(Struct, omit_defaults=True, rename=STORED_NAMES, gc=False):
    id: int
    path: str = ""  # below its model; the whole name if it has none
    model: int | None = None
    registration: Registration = "free"
    shape: tuple[int, ...] = ()
    dtype: str = ""
    built: Site | None = None
    placed: Site | None = None  # the assignment that last put it, or a module around it, into the model
    order: int = 0  # when that was, on the scale of `Optimizer.order`
    instances: int = 1  # short-lived tensors from one line share a record
    declared: bool = False  # the framework's parameter class, not a bare tensor
    input_like: bool = False  # data or an activation that asks for a gradient, not a weight
    retired: bool = False  # was in a model, and no longer is
    evaluating: bool = False  # its module was in evaluation mode at every backward that was sampled

    trainable: bool = True
    frozen_at: Site | None = None
    frozen_step: int = 0
    attempt: Attempt | None = None
    zeroed_at: Site | None = None

    read: bool = False  # a traced op read it
    reaches_loss: bool = False  # its value, with or without a graph
    reached: int = 0  # backward passes that delivered a gradient
    reached_steps: int = 0  # the steps in which they did
    backward: Site | None = None
    no_gradient: Streak = field(default_factory=Streak)  # an update came and no gradient had
    penalty_only: Streak = field(default_factory=Streak)  # only a penalty on the weights delivers one
    blockers: list[Blocker] = []

    zero: Streak = field(default_factory=Streak)
    gradient: float = 0.0  # largest finite element seen
    relative_gradient: float = 0.0  # the same, over the largest of any parameter in that backward
    net_gradient: Ratio = field(default_factory=Ratio)  # the sum of the gradient's parts, over the largest of them
    net_gradient_in_step: Ratio = field(default_factory=Ratio)  # the same, of all that its optimizer is about to use
    satisfied: bool = False  # every loss term that it feeds was zero at the last trace
    overflow: Streak = field(default_factory=Streak)  # the gradient is not finite
    non_finite: bool = False

    cleared: Streak = field(default_factory=Streak)
    partly_cleared: Streak = field(default_factory=Streak)
    overwritten: Streak = field(default_factory=Streak)  # a backward replaced a gradient that nothing had used
    overwritten_at: Site | None = None
    overwritten_from: Site | None = None
    batches_lost: int = 0
    cleared_at: Site | None = None
    discarded: int = 0  # gradients that were cleared with no update in between
    not_cleared: Streak = field(default_factory=Streak)  # the last update's gradient went into this one

    fed: int = 0  # sampled updates that had a gradient and a rate
    moved: int = 0  # those that changed the value
    moved_time: int = 0
    reloads: int = 0  # of a saved state, since training began
    largest_move: float = 0.0  # in one update, relative to the largest element
    moved_share: float = 0.0  # of the elements that had a gradient
    unchanged: Streak = field(default_factory=Streak)  # got a gradient and kept its value
    moved_without_gradient: Streak = field(default_factory=Streak)  # a step moved it without a gradient
    moved_while_frozen: int = 0
    written: int = 0  # changed by other code, without a gradient
    undone: Streak = field(default_factory=Streak)  # a step moved it, and it was back by the next backward
    redrawn: Streak = field(default_factory=Streak)  # a step moved it, and it was drawn afresh
    written_at: Site | None = None
    write_op: str = ""
    write_keeps_value: bool = False  # the written value was computed from the parameter, as in a constraint
    updated_at: Site | None = None  # a hand-written update
    copy_updated_at: Site | None = None  # a hand-written update whose result is a new tensor
    shares_with: int | None = None  # another parameter, whose memory it was given
    shared_at: Site | None = None
    adjusted: int = 0  # other code changed it after a step
    bypassed: Streak = field(default_factory=Streak)  # this process's own backward gives it no gradient
    replicated: bool = False
    sharded: bool = False
    empty: bool = False  # this process holds none of its elements
    demanded: bool = False  # it had no gradient when the framework needed one, and that raised
    digests: dict[int, int] = {}  # of its values, by step, to compare with other ranks
    changed: bool = False  # in any way, since it was first sampled
    probed: bool = False  # differentiated in a way that serves analysis as well as training, such as a Jacobian
    unreadable: bool = False  # this process cannot measure its values
    handed_gradient: bool = False  # other code fills its `.grad`
    left_behind: Streak = field(default_factory=Streak)  # the optimizer's copy of it has moved on, and it has not
    estimated: bool = False  # its history's figures come from a sample
    converted_at: Site | None = None  # what gave it its dtype
    read_by: str = ""  # the last layer's op that was traced to read it
    gradient_digests: dict[int, int] = {}  # by step, after a backward that was to average it over the ranks


class Model(Struct, omit_defaults=True):
    name: str
    built: Site | None = None
    modules: dict[str, Site] = {}  # where each submodule was built, by path
    running_statistics: bool = False
    replaced_by: int | None = None  # the model that took its name in a notebook, where no other name leads to it


class Group(Struct, omit_defaults=True):
    parameters: list[int] = []
    rate: float | None = None
    first_rate: float | None = None
    built_at_zero: bool = False  # before any schedule
    peak_rate: float = 0.0
    relative_rate: Ratio = field(default_factory=Ratio)  # over its peak
    decays: bool = False
    maximizes: bool = False
    settings: dict[str, float] | None = None  # such as its momentum, as they were at first


class Optimizer(Struct, omit_defaults=True):
    kind: str
    name: str = "optimizer"
    built: Site | None = None
    order: int = 0
    listed_at: Site | None = None  # the user's function that told a library what to put in it
    adopted: bool = False  # built before watching began
    groups: list[Group] = []
    steps: int = 0
    time: int = 0  # of its last step
    longest_pause: int = 0
    step_site: Site | None = None
    fed_by: Site | None = None  # the backward before its last step
    rate_site: Site | None = None  # the scheduler or assignment that sets its rates
    loaded_at: Site | None = None  # its `load_state_dict`
    scheduled: bool = False
    unfed: Streak = field(default_factory=Streak)  # stepped with no backward for it
    waiting_loss: Site | None = None  # a loss that was computed before such a step
    skipped: Streak = field(default_factory=Streak)
    scaler_site: Site | None = None
    scalers: int = 0
    scaler_built: Site | None = None
    stateful: bool = False
    rebuilds: int = 0  # on the same line, for the same weights, with their values kept and its state lost

    @property
    def parameters(self) -> list[int]:
        return [number for group in self.groups for number in group.parameters]


class InertTerm(Struct, omit_defaults=True):
    blocker: Blocker
    added_at: Site | None
    parameters: list[int]
    value: float
    varies: bool = False
    misdirected: bool = False  # it gives a gradient, but only to parameters that the next step does not update
    halfway: bool = False  # it trains later layers, and these get a gradient only from a penalty on their output
    seen: int = 0
    last_trace: int = 0
    longest_gap: int = 1


AliasUse = Literal["compared", "loaded", "saved", "piled", "averaged", "followed", "shallow"]


class Alias(Struct, omit_defaults=True):
    """A kept tensor or array that shares a parameter's memory, and what showed that it was taken for a copy."""

    site: Site | None
    use: AliasUse
    used_at: Site | None
    parameters: list[int] = []


class Clipping(Struct, omit_defaults=True):
    site: Site | None
    idle: Streak = field(default_factory=Streak)
    reason: Literal["empty", "no-gradient", "after-step"] = "empty"


class Origin(Struct, omit_defaults=True):
    """Where a NaN or an infinity was born. One that is "masked" came with an input, and was kept out of the loss."""

    phase: Literal["forward", "backward", "input", "masked", "step", "unknown"]
    op: str
    site: Site | None
    step: int
    exact: bool = True
    related: list[Mark] = []


class GraphlessLoss(Struct, omit_defaults=True):
    """The last backward raised, because the loss had no graph."""

    site: Site | None
    step: int
    traced: bool
    parameters: list[int] = []  # that its value came from
    disabled_at: Site | None = None


class Part(Struct):
    """Of a gradient. Shares are projections on the whole, and add up to 1."""

    name: str
    norm: float
    share: float | None
    cosine: float | None


class TermPart(Struct):
    """One term of a loss or one use of a parameter, or `count` of them from one line."""

    whole: Part
    site: Site | None
    modules: list[Part] = []
    count: int = 1
    reduction: str = ""
    has_graph: bool = True


class SharedUse(Struct):
    parameters: list[str]
    uses: list[TermPart] = []
    cancelling: list[str] = []


class BackwardPart(Struct):
    site: Site | None
    norm: float | None = None
    fate: Literal["added", "used", "partly lost", "lost"] = "added"  # "used" is added, and then used by a step
    terms: list[TermPart] = []
    shared: list[SharedUse] = []


class Holder(Struct):
    """A line, and the bytes that it keeps for backward."""

    site: Site | None
    size: int
    tensors: int


class Explanation(Struct):
    step: int = 0  # updates before the one that is explained
    backwards: list[BackwardPart] = []
    memory: list[Holder] = []
    notes: list[str] = []

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def note_failure(self, error: Exception) -> None:
        self.note(f"the explanation is incomplete, because gradwhy itself failed: {error!r}"[:300])


# "stopped" is by `--steps`, and "replaced" by `os.exec`.
Ending = Literal["running", "finished", "stopped", "raised", "killed", "replaced"]


class RunEnding(Struct, frozen=True, omit_defaults=True):
    """Of all the processes together."""

    ending: Ending = "running"
    exception: str = ""
    signal: str = ""
    site: Site | None = None


class Evidence(Struct, omit_defaults=True):
    framework: str = ""
    rank: int | None = None
    ranks: int = 0
    job: str = ""  # the same on every rank of a job
    started: float = 0.0
    replica_ranks: tuple[int, ...] = ()  # those with which its DistributedDataParallel averages
    splits_model: bool = False  # it trades activations with other ranks, as in tensor or pipeline parallelism
    restarts: int = 0  # of the job's workers, before this one began; known only in a saved folder
    unsynced_at: Site | None = None  # if the last backward did not average over the ranks
    no_sync_at: Site | None = None
    moved_after_wrap: Site | None = None  # a cast of a module, or a change of its device
    time: int = 0
    steps: int = 0
    backwards: int = 0
    traces: int = 0
    last_backward: Site | None = None
    first_loss: float = 0.0  # the size of the first that was sampled and was not 0
    last_loss: float = 0.0
    bad_loss: Streak | None = None  # it is NaN or infinite
    scaled: bool = False  # a gradient scaler is at work, so an overflow may be on purpose
    parameters: dict[int, Parameter] = {}
    models: dict[int, Model] = {}
    optimizers: list[Optimizer] = []
    inert_terms: list[InertTerm] | None = None
    aliases: list[Alias] | None = None
    clippings: list[Clipping] | None = None
    curves: list[Curve] | None = None
    objectives: dict[int, Objective] | None = None  # by curve
    validations: list[Validation] | None = None
    structure: Structure | None = None
    loads: Loads | None = None
    modes: Modes | None = None
    schedules: Schedules | None = None
    batches: Batches | None = None
    constant_terms: list[ConstantTerm] | None = None
    forwards: list[Forward] | None = None
    stale_casts: list[StaleCast] | None = None
    maskings: list[Masking] | None = None
    setup: Setup | None = None
    inputs: list[Input] | None = None
    heartbeat: Heartbeat | None = None
    trial: Trial | None = None
    idle_unfreeze: Site | None = None  # a library was asked to unfreeze, and all that it touched was trainable
    origin: Origin | None = None
    graphless: GraphlessLoss | None = None
    unsupported: list[str] = []  # ways of training that were seen, and cannot be followed
    blind_spots: list[str] = []  # places where causes cannot be seen
    failures: list[str] = []  # of the observer itself
    ending: Ending = "running"
    ended_by: str = ""  # the type of the exception, or the name of the signal; never a message, which may hold anything
    ended_at: Site | None = None  # the user's line that raised
    run: RunEnding | None = None  # added by the supervisor, if it knows more than the processes could say
    explanation: Explanation | None = None
    out_of_memory: list[Holder] | None = None
    notes: list[str] = []  # about the recording
    copy_stride: int | None = None  # if the copies had to be thinned

    @property
    def schedulers(self) -> list[Scheduler]:
        return self.schedules.schedulers if self.schedules else []

    @property
    def loaders(self) -> list[Loader]:
        return self.batches.loaders if self.batches else []

    def name_of(self, parameter: Parameter) -> str:
        model = self.models.get(parameter.model or -1)
        return f"{model.name}.{parameter.path}" if model else parameter.path
