"""Random training scripts as source text. A seed gives a healthy one, in which one fault can be planted."""

import random
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass

MARK = "# planted"  # ends each line at which the finding may point
LATE_STEP = 30

# Layers, and their use in `forward`, where x is (batch, 6, 16). `@` is the block's own name.
STEMS = {
    "linear": ("@ = nn.Linear(5, 16)", "x = @(x)"),
    "embedding": ("@ = nn.Embedding(12, 16)", "x = @((x[..., 0].abs() * 4).long().clamp(max=11))"),
    "positions": ("@ = nn.Linear(5, 16)\n@_at = nn.Parameter(torch.zeros(6, 16))", "x = @(x) + @_at"),
    "image": ("@ = nn.Conv2d(1, 16, (3, 5), padding=(1, 0))", "x = @(x[:, None]).squeeze(3).transpose(1, 2)"),
}
BLOCKS = {
    "mlp": ("@ = nn.Sequential(nn.Linear(16, 24), ACT, nn.Linear(24, 16))", "x = @(x)"),
    "conv": ("@ = nn.Sequential(nn.Conv1d(16, 16, 3, padding=1), ACT)", "x = @(x.transpose(1, 2)).transpose(1, 2)"),
    "batch norm": ("@ = nn.Sequential(nn.Conv1d(16, 16, 1), nn.BatchNorm1d(16), ACT)", "x = @(x.mT).mT"),
    "group norm": ("@ = nn.GroupNorm(4, 16)", "x = @(x.mT).mT"),
    "layer norm": ("@ = nn.LayerNorm(16)", "x = @(x)"),
    "rms norm": ("@ = nn.RMSNorm(16)", "x = @(x)"),
    "weight norm": ("@ = nn.utils.parametrizations.weight_norm(nn.Linear(16, 16))", "x = @(x).tanh()"),
    "dropout": ("@ = nn.Sequential(nn.Linear(16, 16), ACT, nn.Dropout(0.2))", "x = @(x)"),
    "residual": ("@ = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), ACT)", "x = x + @(x)"),
    "zero start": ("@ = nn.Linear(16, 4)\n@_up = nn.Parameter(torch.zeros(4, 16))", "x = x + @(x) @ @_up"),
    "branches": ("@ = nn.ModuleList(nn.Linear(16, 8) for _ in range(2))", "x = torch.cat([f(x) for f in @], -1)"),
    "gate": ("@ = nn.Linear(16, 32)", "value, gate = @(x).chunk(2, -1)\nx = value * gate.sigmoid()"),
    "turns": ("@ = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))", "x = @[step % 2](x)"),
    "shared": ("@ = nn.Linear(16, 16)", "for _ in range(3):\n    x = x + @(x).tanh()"),
    "tied": ("@ = nn.Linear(16, 8)", "x = F.linear(@(x).tanh(), @.weight.T)"),
    "straight through": ("@ = nn.Linear(16, 16)", "x = @(x)\nx = x + (x.sign() - x).detach()"),
    "checkpoint": ("@ = nn.Sequential(nn.Linear(16, 16), ACT)", "x = checkpoint(@, x, use_reentrant=False)"),
    "gru": ("@ = nn.GRU(16, 16, batch_first=True)", "x, _ = @(x)"),
    "lstm": ("@ = nn.LSTM(16, 8, batch_first=True, bidirectional=True)", "x, _ = @(x)"),
    "attention": ("@ = nn.MultiheadAttention(16, 2, batch_first=True)", "x = x + @(x, x, x)[0]"),
    "causal": ("@ = nn.Linear(16, 48)", "x = x + F.scaled_dot_product_attention(*@(x).chunk(3, -1), is_causal=True)"),
    "encoder": ("@ = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)", "x = @(x)"),
}
LINEAR_BLOCKS = ["zero start", "branches", "turns"]
ACTIVATIONS = ["nn.ReLU()", "nn.ReLU(inplace=True)", "nn.GELU()", "nn.Tanh()", "nn.SiLU()", "nn.LeakyReLU()"]
POOLS = ["x.mean(1)", "x[:, -1]", "x.amax(1)"]
LOSSES = ["F.mse_loss(out, y)", "F.cross_entropy(out, y.argmax(1))", "(out - y).abs().mean()", "F.huber_loss(out, y)"]
OPTIMIZERS = [
    "SGD({}, lr=0.05)",
    "SGD({}, lr=0.02, momentum=0.9, weight_decay=1e-4)",
    "Adam({}, lr=3e-3)",
    "Adam({}, lr=3e-3, foreach=True, amsgrad=True)",
    "AdamW({}, lr=3e-3, weight_decay=0.1)",
    "AdamW({}, lr=3e-3, fused=True)",
    "RMSprop({}, lr=1e-3)",
    "Adagrad({}, lr=0.01)",
]
UPDATES_BY_HAND = ["p -= 0.05 * p.grad", "p.data.add_(p.grad, alpha=-0.05)", "p.data = p.data - 0.05 * p.grad"]
SCHEDULERS = [
    "StepLR(optimizer, 10, 0.7)",
    "CosineAnnealingLR(optimizer, STEPS)",
    "LambdaLR(optimizer, lambda done: min(done / 5, 1.0))",
]
CLIPS = ["nn.utils.clip_grad_norm_({}, 1.0)", "nn.utils.clip_grad_value_({}, 0.5)"]
EVALUATION = """\
if step % 7 == 3:
    net.eval()
    with torch.{}():
        keep(net(torch.randn(4, 6, 5)).argmax(1))
    net.train()"""
AVERAGING = """\
with torch.no_grad():
    for slow, fast in zip(average.parameters(), net.parameters()):
        slow.lerp_(fast, 0.1)"""

TEMPLATE = """\
import hashlib, random
from torch.utils.checkpoint import checkpoint
random.seed(0)
np.random.seed(0)
digest = hashlib.sha256()

def keep(*values):
    for value in values:
        digest.update(np.asarray(value).tobytes())

class Net(nn.Module):
    def __init__(self):
        super().__init__()
{layers}

    def forward(self, x):
{forward}

STEPS = {steps}
net = Net()
truth = torch.randn(5, 3)
{setup}
for step in range(STEPS):
{loop}

keep(*net.state_dict().values(), torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1])
{ending}
print(digest.hexdigest())
"""


class Program:
    """Each list holds statements, and a fault edits them."""

    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        self.steps = pick.randrange(20, 45)
        self.layers, self.forward = [], []
        kinds = [pick.choice(list(STEMS.values())), *pick.choices(list(BLOCKS.values()), k=pick.randint(1, 4))]
        for number, (layers, use) in enumerate(kinds):
            self.layers.append(_named(layers, number).replace("ACT", pick.choice(ACTIVATIONS)))
            self.forward.append(_named(use, number))
        self.layers.append("self.head = nn.Linear(16, 3)")
        pool = pick.choice(POOLS)
        if BLOCKS["lstm"] in kinds:  # its reverse half has seen nothing at the last position, which is a real fault
            pool = POOLS[0]
        if all(
            kind in [BLOCKS[name] for name in LINEAR_BLOCKS] for kind in kinds[1:]
        ):  # that would be a real fault too
            pool = f"{pool}.tanh()"
        self.forward.append(f"return self.head({pool})")
        self.loss = [f"loss = {pick.choice(LOSSES)}"]
        self.accumulation = pick.choice([1, 1, 2, 3])
        self.backward = f"(loss / {self.accumulation}).backward()" if self.accumulation > 1 else "loss.backward()"
        self.optimizer = pick.choice(OPTIMIZERS) if self._chance(0.8) else None
        self.held = pick.choice(["net.parameters()", "[p for p in net.parameters() if p.requires_grad]"])
        self.by_hand = pick.choice(UPDATES_BY_HAND)
        self.scheduler = pick.choice(SCHEDULERS) if self._chance(0.4) else None
        self.clear = pick.choice(
            ["net.zero_grad()", "optimizer.zero_grad()", "for p in net.parameters(): p.grad = None"]
        )
        self.clears_first = self._chance(0.7)
        self.clip = pick.choice(CLIPS).format("net.parameters()") if self._chance(0.3) else None
        self.step = "optimizer.step()"
        self.frozen = self._chance(0.2)
        self.averaged = self._chance(0.2)
        self.evaluation = pick.choice(["no_grad", "inference_mode"]) if self._chance(0.4) else None
        self.before_optimizer, self.after_optimizer, self.before_step, self.after_step = [], [], [], []
        self.optimizer_mark = ""

    def _chance(self, share):
        return self.random.random() < share

    def need_optimizer(self):
        self.optimizer = self.optimizer or self.random.choice(OPTIMIZERS)

    def source(self):
        setup = ["net.part0.requires_grad_(False)"] if self.frozen else []
        setup += self.before_optimizer
        after, ending = list(self.after_step), []
        if self.optimizer:
            setup.append(f"optimizer = torch.optim.{self.optimizer.format(self.held)}{self.optimizer_mark}")
            ending.append("keep(*(value for state in optimizer.state.values() for value in state.values()))")
            clear, update = self.clear, self.step
            if self.scheduler:
                setup.append(f"scheduler = torch.optim.lr_scheduler.{self.scheduler}")
                after.append("scheduler.step()")
        else:
            clear = self.clear.replace("optimizer", "net")
            each = f"for p in net.parameters():\n    if p.grad is not None:\n        {self.by_hand}"
            update = f"with torch.no_grad():\n{_block([each], 1)}"
        setup += self.after_optimizer
        if self.averaged:
            setup += ["average = Net().requires_grad_(False)", "average.load_state_dict(net.state_dict())"]
            after.append(AVERAGING)
            ending.append("keep(*average.state_dict().values())")
        if self.evaluation:
            after.append(EVALUATION.format(self.evaluation))
        batch = ["x = torch.randn(8, 6, 5)", "y = x.mean(1) @ truth", "out = net(x)", *self.loss, self.backward]
        if self.accumulation > 1:
            batch = [f"for _ in range({self.accumulation}):\n{_block(batch, 1)}"]
        loop = [*batch, self.clip, *self.before_step, update]
        loop = [clear, *loop] if self.clears_first else [*loop, clear]
        return TEMPLATE.format(
            layers=_block(self.layers, 2),
            forward=_block(self.forward, 2),
            steps=self.steps,
            setup=_block(setup, 0),
            loop=_block([*loop, *after], 1),
            ending=_block(ending, 0),
        )


def _named(text, number):
    return text.replace(" @ ", " MATMUL ").replace("@", f"self.part{number}").replace("MATMUL", "@")


def _block(statements, depth):
    return textwrap.indent("\n".join(filter(None, statements)), "    " * depth)


@dataclass
class Fault:
    plant: Callable
    code: str
    can_begin_late: bool


FAULTS = []


def fault(code, late=False):
    def register(plant):
        FAULTS.append(Fault(plant, code, late))
        return plant

    return register


def _in_forward(program, when, *statements):
    """Between two blocks, with something to train before it."""
    program.frozen = False
    place = program.random.randint(1, len(program.forward) - 1)
    program.forward.insert(place, when(program.random.choice(statements)))


def _start_away_from_zero(program):
    """A weight that stays next to zero starves those before it, which would be a second fault."""
    program.layers = [text.replace("zeros", "randn") for text in program.layers]


@fault("graph-cut", late=True)
def cut(program, when):
    ways = ["x.detach()", "x.data", "torch.tensor(x.tolist())", "torch.from_numpy(x.detach().numpy())"]
    _in_forward(program, when, *(f"x = {way}  {MARK}" for way in ways))


@fault("grad-disabled", late=True)
def disable(program, when):
    ways = ["no_grad()", "set_grad_enabled(False)"]
    _in_forward(program, when, *(f"with torch.{way}:  {MARK}\n    x = x.tanh()" for way in ways))


@fault("non-differentiable", late=True)
def discretise(program, when):
    _in_forward(program, when, f"x = (x > x.mean()).float()  {MARK}", f"x = (x * 99).long() / 99  {MARK}")


@fault("zero-gradient", late=True)
def flatten(program, when):
    _in_forward(program, when, *(f"x = {way}  {MARK}" for way in ["x.sign()", "(x * 99).round() / 99"]))


@fault("vanishing-gradient")
def fade(program, when):
    _start_away_from_zero(program)
    _in_forward(program, when, f"x = x.detach() + 1e-20 * x  {MARK}")


@fault("non-finite")
def poison(program, when):
    _in_forward(program, when, *(f"x = (x - x.mean()).{way}()  {MARK}" for way in ["sqrt", "log"]))


@fault("unused-parameter")
def leave_out(program, when):
    program.need_optimizer()
    program.layers.append(f"self.spare = nn.Linear(16, 16)  {MARK}")
    if program.random.random() < 0.5:
        _in_forward(program, when, f"self.spare(x)  {MARK}")


@fault("unregistered-parameter")
def hide_in_list(program, when):
    program.layers.append(f"self.extra = [nn.Linear(16, 16)]  {MARK}")
    _in_forward(program, when, "x = self.extra[0](x)")


@fault("freeze-ineffective")
def misspell_freeze(program, when):
    ways = ["net.head.requires_grad = False", "for p in net.head.parameters(): p.require_grad = False"]
    program.before_optimizer.append(f"{program.random.choice(ways)}  {MARK}")


@fault("inert-loss-term")
def add_inert_term(program, when):
    ways = ["out.detach().square().mean()", "net.head.weight.data.norm()", "(out.argmax(1) != 0).float().mean()"]
    program.loss.append(f"loss = loss + 0.1 * {program.random.choice(ways)}  {MARK}")


@fault("aliased-snapshot")
def keep_false_copy(program, when):
    program.by_hand = UPDATES_BY_HAND[0]  # `p.data = new` would leave a true copy behind
    program.after_step.append(f"if step == 5:\n    best = net.state_dict()  {MARK}")
    program.after_step.append("if step == STEPS - 1:\n    net.load_state_dict(best)")


@fault("backward-missing")
def forget_backward(program, when):
    program.need_optimizer()
    program.backward, program.clip = "loss.backward", None
    program.step += f"  {MARK}"


@fault("grad-cleared", late=True)
def clear_too_early(program, when):
    program.need_optimizer()
    program.before_step.append(when(f"optimizer.zero_grad()  {MARK}"))


@fault("grad-accumulating")
def never_clear(program, when):
    program.need_optimizer()
    program.optimizer = re.sub(r"lr=[^,)]+", "lr=1e-3", program.optimizer)  # or the pile ends in NaN
    program.clear = ""
    program.step += f"  {MARK}"


@fault("clipping-ineffective")
def clip_nothing(program, when):
    program.after_optimizer.append("weights = net.parameters()")
    program.clip = f"nn.utils.clip_grad_norm_(weights, 1.0)  {MARK}"


@fault("not-in-optimizer")
def hold_the_head_only(program, when):
    program.need_optimizer()
    program.held, program.optimizer_mark = "net.head.parameters()", f"  {MARK}"


@fault("stale-parameter")
def replace_the_head(program, when):
    program.need_optimizer()
    program.after_optimizer.append(f"net.head = nn.Linear(16, 3)  {MARK}")


@fault("step-missing")
def forget_step(program, when):
    program.need_optimizer()
    program.step, program.optimizer_mark = "optimizer.step", f"  {MARK}"
    program.backward += f"  {MARK}"


@fault("zero-learning-rate", late=True)
def zero_the_rate(program, when):
    program.need_optimizer()
    program.scheduler = None
    program.before_step.append(when(f"optimizer.param_groups[0]['lr'] = 0.0  {MARK}"))


@fault("optimizer-recreated")
def rebuild_optimizer(program, when):
    program.optimizer, program.scheduler = "Adam({}, lr=1e-3)", None
    program.before_step.append(f"optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)  {MARK}")


@fault("update-lost")
def shrink_the_rate(program, when):
    _start_away_from_zero(program)
    program.optimizer, program.optimizer_mark = "SGD({}, lr=1e-30)", f"  {MARK}"
    program.step += f"  {MARK}"


@fault("update-overwritten", late=True)
def restore_the_head(program, when):
    program.need_optimizer()
    program.after_optimizer.append("first = copy.deepcopy(net.head.state_dict())")
    program.after_step.append(when(f"net.head.load_state_dict(first)  {MARK}"))


def healthy(seed):
    return Program(seed).source()


def faulty(seed):
    """The source, and the code that is right for it. Consecutive seeds go through all the faults."""
    program, chosen = Program(seed), FAULTS[seed % len(FAULTS)]
    late = chosen.can_begin_late and program.random.random() < 0.4
    if late:
        program.steps += LATE_STEP + 20
    chosen.plant(program, lambda text: f"if step >= {LATE_STEP}:\n{_block([text], 1)}" if late else text)
    return program.source(), chosen.code
