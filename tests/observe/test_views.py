"""Random graphs of views and writes in place. Torch makes a view's node when it is first asked, and we ask early."""

import random

import pytest
from harness import run_source

STATEMENTS = [
    "{new} = {a}.t()",
    "{new} = {a}.view(16).view(4, 4)",
    "{new} = {a}[:]",
    "{new} = {a}[:1].expand(4, 4) * 1",
    "{new} = ({a} + 0.3 * {b}).tanh() * 1",
    "{new} = F.linear({a}, {b}.detach() / 9)",
    "{new} = {a}.sum(0) + {b}",
    "{new} = torch.cat([{a}, {b}]).view(2, 4, 4).mean(0)",
    "{new} = net({a}.clone()[None])[0]",
    "{new} = Double.apply({a})",
    "{new} = {a}.type_as({b}) + kept.sum(0)",
    "{new} = {a}.to_sparse().to_dense() * 1",
    "{new} = torch.view_as_real(torch.view_as_complex({a}.contiguous().view(4, 2, 2))).view(4, 4)",
    "{a}.mul_(0.9)",
    "{a}.detach().add_({b}.detach().sum() / 99)",
    "with torch.inference_mode(): seen.append(({a} + {b}).sum().item())",
    "{a}[0] += {b}[1].sum()",
    "{a}.data.mul_(0.9)",
    "with torch.no_grad(): {a}.add_(0.1)",
    "with torch.no_grad(): seen.append(({a} * kept).sum().item())",
    "seen.append({a}.detach().norm().item() + kept.detach().sum().item())",
    "seen.append({a}.argmax().item() + torch.zeros_like({b}).sum().item())",
    "seen.append(({a} > {b}).sum().item())",
    "{a}.grad_fn.register_prehook(lambda gradients: seen.append(gradients[0].sum().item()))",
    "{a}.retain_grad(); retained.append({a})",
    # Torch itself crashes if the first hook has to make the node.
    "{a}._backward_hooks is None and {a}.grad_fn; {a}.register_hook(lambda gradient: 0.9 * gradient)",
]
PROGRAM = """
import signal
from contextlib import nullcontext
from gradwhy import explain
signal.alarm(100)  # a deadlock must not hang the tests
class Double(torch.autograd.Function):
    forward = staticmethod(lambda _, x: 2 * x)
    backward = staticmethod(lambda _, gradient: 2 * gradient)
for body in {bodies}:
    net, seen = nn.Linear(4, 4), []
    kept = net.kept = net.weight.t()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for _ in range(3):
        retained, v0 = [], net(torch.randn(4, 4))
        optimizer.zero_grad()
        try:
            with {context}():
                exec(body)
        except (RuntimeError, AttributeError) as error:
            seen.append(str(error)[:60])
            break
        seen += [each.grad is None or each.grad.tolist() for each in (*net.parameters(), *retained)]
        optimizer.step()
    print(seen)
"""


def body(seed):
    rng, known, lines = random.Random(seed), ["v0"], []
    for statement in rng.choices(STATEMENTS, k=14):
        new = f"v{len(known)}"
        lines.append(statement.format(new=new, a=rng.choice(known), b=rng.choice(known)))
        known += [new] * ("{new}" in statement)
    terms = (f"{rng.random():.2f} * {name}.sum()" for name in rng.sample(known, min(len(known), 5)))
    return "\n".join([*lines, f"({' + '.join(terms)}).backward()"])


def trace_always(observer):
    observer.schedule.traces = lambda *_: True


CHOSEN = [
    """
part, pairs = v0[:, :2], torch.view_as_complex(v0.view(4, 2, 2))
v0.mul_(0.9)
with torch.inference_mode(): seen.append(pairs.abs().sum().item())
(Double.apply(part) + pairs.imag).square().sum().backward()
""",
    """
part = v0.t()
part.retain_grad(); retained.append(part)
loss = part.sum()
v0.detach().add_(1)
seen.append((part > 0).sum().item())
loss.backward()
""",
    """
part = v0.t()
part.register_hook(lambda gradient: 2 * gradient)
loss = part.sum()
v0.detach().add_(1)
seen.append((part > 0).sum().item())
part.register_hook(lambda gradient: 3 * gradient)
loss.backward()
""",
]


@pytest.mark.parametrize("context", ["nullcontext", "explain"])
@pytest.mark.parametrize("random_ones", [0, pytest.param(150, marks=pytest.mark.slow)])
def test_they_give_the_same_gradients_and_errors(random_ones, context):
    bodies = [*CHOSEN, *map(body, range(random_ones))]
    bare = run_source(PROGRAM.format(bodies=bodies, context="nullcontext"), watched=False)
    watched = run_source(PROGRAM.format(bodies=bodies, context=context), sabotage=trace_always)
    assert (bare.error, watched.error, watched.evidence.failures) == (None, None, [])
    pairs = zip(bodies, bare.stdout.splitlines(), watched.stdout.splitlines(), strict=True)
    assert [text for text, one, other in pairs if one != other] == []


HOOKED = """
class Stop(torch.autograd.Function):
    @staticmethod
    def forward(_, x): return x.view_as(x)
    backward = staticmethod(lambda _, gradient: 0 * gradient)
first, last = nn.Linear(4, 8), nn.Linear(8, 1)
optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()], lr=0.05)
for _ in range(20):
    x = torch.randn(32, 4)
    {cause}
    view.register_hook(lambda _: None)
    optimizer.zero_grad()
    F.mse_loss(last({hidden}), x[:, :1]).backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("cause", "hidden", "code"),
    [
        ("view = x.sub_(1)[None].requires_grad_(); h = first(view)[0].detach()", "h", "graph-cut"),
        ("view = Stop.apply(first(x).relu_())", "view", "zero-gradient"),
        ("with torch.no_grad(): view = first.weight.t()", "(x @ view + first.bias).relu()", "grad-disabled"),
    ],
)
def test_a_hook_on_a_view_of_what_was_written_before_hides_no_cause(cause, hidden, code):
    outcome = run_source(HOOKED.format(cause=cause, hidden=hidden))
    assert outcome.evidence.failures == []
    assert [(each.code, each.site.source.strip()) for each in outcome.alarms] == [(code, cause)]
