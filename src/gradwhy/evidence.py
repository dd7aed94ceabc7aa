"""What an observer saw in one process: plain records with no tensor in them and no judgement.

*Time* counts backward passes, and optimizer steps that came without one. *Step* counts updates, and is what users see.
Every record is bounded, so evidence does not grow with the length of a run. New fields need a default.
"""

from typing import Literal

from msgspec import Struct, field


class Site(Struct, frozen=True, omit_defaults=True):
    """A span of source. Columns count characters from 0."""

    file: str
    line: int
    column: int = 0
    end_column: int = 0
    function: str = ""
    source: str = ""  # the whole line
    text: str = ""  # the span, on one line
    ignores: tuple[str, ...] = ()  # codes silenced by a comment here; "*" is all
    library: "Site | None" = None  # the line inside a library that this call led to


class Mark(Struct, frozen=True):
    site: Site
    label: str


class Streak(Struct, omit_defaults=True):
    """How often a symptom was looked for, and for how long it has now been seen at every look."""

    looks: int = 0
    hits: int = 0
    count: int = 0  # looks in the present streak
    since: int = 0  # time of its first look
    since_step: int = 0
    until: int = 0
    longest: int = 0  # span of the longest streak that ended

    def note(self, seen: bool, time: int, step: int) -> None:
        self.looks += 1
        if seen:
            if not self.count:
                self.since, self.since_step = time, step
            self.hits += 1
            self.count += 1
            self.until = time
        elif self.count:
            self.longest = max(self.longest, self.span)
            self.count = 0

    @property
    def span(self) -> int:
        return self.until - self.since + 1 if self.count else 0

    @property
    def always(self) -> bool:
        return self.hits == self.looks > 0

    @property
    def unusual(self) -> bool:
        """Far longer than any gap that the same run got over, such as a rarely chosen expert's."""
        return self.span > 3 * self.longest

    @property
    def holds(self) -> bool:
        """Seen from the start, or for long enough at the end that it is no passing gap."""
        if self.always:
            return self.count >= 2
        return self.count >= 3 and self.span >= 8 and self.unusual

    @property
    def undecided(self) -> bool:
        """The first of its kind, begun late, and too short as yet to hold."""
        return self.count > 0 and not (self.longest or self.always or self.holds)


BlockerKind = Literal["cut", "disabled", "discrete", "zero", "shrunk", "dropped"]


class Blocker(Struct, omit_defaults=True):
    """Something between a parameter and the loss. It is no fault unless the parameter also has a symptom."""

    kind: BlockerKind
    op: str
    site: Site | None
    related: list[Mark] = []
    exact: bool = True  # False if the value was lost from sight on its way to the loss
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
    target: Literal["module", "parameter", "alias"]
    site: Site | None


# How the framework knows a weight. All but the first two are unknown to the model that uses them.
Standing = Literal[
    "registered", "free", "container", "tensor", "converted", "temporary", "random", "redrawn", "unlisted"
]


class Parameter(Struct, omit_defaults=True):
    id: int
    path: str = ""  # below its model; the whole name if it has none
    model: int | None = None
    standing: Standing = "free"
    shape: tuple[int, ...] = ()
    dtype: str = ""
    built: Site | None = None
    placed: Site | None = None  # the assignment that last put it, or a module around it, into the model
    order: int = 0  # when that was, on the scale of `Optimizer.order`
    instances: int = 1  # short-lived tensors from one line share a record
    declared: bool = False  # the framework's parameter class, not a bare tensor
    input_like: bool = False  # data or an activation that asks for a gradient, not a weight
    retired: bool = False  # was in a model, and no longer is
    evaluating: bool = False  # its module was in evaluation mode at every backward that was looked at

    trainable: bool = True
    frozen_at: Site | None = None
    frozen_step: int = 0
    attempt: Attempt | None = None
    zeroed_at: Site | None = None

    read: bool = False  # a traced op read it
    reaches_loss: bool = False  # its value, with or without a graph
    reached: int = 0  # backward passes that delivered a gradient
    backward: Site | None = None
    dry: Streak = field(default_factory=Streak)  # an update came and no gradient had
    penalty_only: Streak = field(default_factory=Streak)  # only a penalty on the weights delivers one
    blockers: list[Blocker] = []

    zero: Streak = field(default_factory=Streak)
    gradient: float = 0.0  # largest finite element seen
    relative_gradient: float = 0.0  # the same, over the largest of any parameter in that backward
    cancels: Streak = field(default_factory=Streak)  # large parts that sum to rounding noise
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
    carried: Streak = field(default_factory=Streak)  # the last update's gradient went into this one

    fed: int = 0  # updates looked at that had a gradient and a rate
    moved: int = 0  # those that changed the value
    moved_time: int = 0
    reloads: int = 0  # of a saved state, since training began
    largest_move: float = 0.0  # in one update, relative to the largest element
    moved_share: float = 0.0  # of the elements that had a gradient
    still: Streak = field(default_factory=Streak)  # got a gradient and kept its value
    coasting: Streak = field(default_factory=Streak)  # a step moved it without a gradient
    coasted_frozen: int = 0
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
    changed: bool = False  # in any way, since it was first looked at
    estimated: bool = False  # its history's figures come from a sample
    converted_at: Site | None = None  # what gave it its dtype


class Model(Struct, omit_defaults=True):
    name: str
    built: Site | None = None
    modules: dict[str, Site] = {}  # where each submodule was built, by path
    running_statistics: bool = False


class Group(Struct, omit_defaults=True):
    parameters: list[int] = []
    rate: float | None = None
    first_rate: float | None = None
    peak_rate: float = 0.0
    stalled: Streak = field(default_factory=Streak)  # the rate is zero, or next to nothing of its peak
    decays: bool = False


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
    """Where a NaN or an infinity was born."""

    phase: Literal["forward", "backward", "input", "step", "unknown"]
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


class Evidence(Struct, omit_defaults=True):
    framework: str = ""
    rank: int | None = None
    ranks: int = 0
    job: str = ""  # the same on every rank of a job
    started: float = 0.0
    unsynced_at: Site | None = None  # if the last backward did not average over the ranks
    no_sync_at: Site | None = None
    time: int = 0
    steps: int = 0
    backwards: int = 0
    traces: int = 0
    last_backward: Site | None = None
    loss_converged: bool = False
    parameters: dict[int, Parameter] = {}
    models: dict[int, Model] = {}
    optimizers: list[Optimizer] = []
    inert_terms: list[InertTerm] = []
    aliases: list[Alias] = []
    clippings: list[Clipping] = []
    idle_unfreeze: Site | None = None  # a library was asked to unfreeze, and all that it touched was trainable
    origin: Origin | None = None
    graphless: GraphlessLoss | None = None
    unsupported: list[str] = []  # ways of training that were seen, and cannot be followed
    blind_spots: list[str] = []  # places where causes cannot be seen
    failures: list[str] = []  # of the observer itself
    ending: Literal["running", "finished", "stopped", "raised"] = "running"
    explanation: Explanation | None = None
    out_of_memory: list[Holder] = []
    notes: list[str] = []  # about the recording
    copy_stride: int | None = None  # if the copies had to be thinned

    def name_of(self, parameter: Parameter) -> str:
        model = self.models.get(parameter.model or -1)
        return f"{model.name}.{parameter.path}" if model else parameter.path
