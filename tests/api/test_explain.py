"""Shares equal what autograd gives the slow way, and taking them changes nothing."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from command import gradwhy as command
from command import report, write
from harness import run_source
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import gradwhy
from gradwhy.present import html, terminal

ACTIVATIONS = [
    torch.tanh,
    F.gelu,
    torch.sin,
    lambda h: h.softmax(1),
    lambda h: h * h.flip(0),
    lambda h: h.clone().relu_(),
]
REDUCTIONS = [lambda h: h.square().mean(), lambda h: h.norm(), lambda h: h.logsumexp(1).sum(), lambda h: h.max()]


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)


def random_terms(seed, weight_for):
    """Weighted terms of a random graph, in which `weight_for(name)` is called at each use of a parameter."""
    choose, values = random.Random(seed), [torch.randn(5, 3, generator=torch.Generator().manual_seed(seed)).double()]
    for _ in range(choose.randint(2, 7)):
        source, name = choose.choice(values), choose.choice("ab")
        value = F.linear(source, weight_for(name)) if choose.random() < 0.7 else source * weight_for(name)[0]
        values.append(choose.choice(ACTIVATIONS)(value))
    outputs = [values[-1], *choose.choices(values[1:], k=choose.randint(0, 3))]
    terms = [choose.uniform(-2, 2) * choose.choice(REDUCTIONS)(output) for output in outputs]
    return [*terms, weight_for("a").abs().sum() / 7]


def running_sum(terms):
    total = 0
    for term in terms:
        total = total + term
    return total


@pytest.mark.parametrize("seed", range(60))
def test_shares_of_random_graphs(seed):
    torch.manual_seed(seed)
    net = nn.ParameterDict({name: torch.randn(3, 3).double() for name in "ab"})
    combine = [sum, running_sum, lambda terms: torch.stack(terms).mean() * len(terms)][seed % 3]
    with gradwhy.explain() as why:
        combine(random_terms(seed, net.__getitem__)).backward()

    stand_ins = {"a": [], "b": []}

    def own_copy(name):
        stand_ins[name].append(net[name].detach().clone().requires_grad_())
        return stand_ins[name][-1]

    sum(random_terms(seed, own_copy)).backward()
    for name in (name for name in "ab" if net[name].grad is not None):
        slow_terms = [
            torch.autograd.grad(term, net[name], retain_graph=True, allow_unused=True)[0]
            for term in random_terms(seed, net.__getitem__)
        ]
        slow_calls = [stand_in.grad for stand_in in stand_ins[name]]
        for shares, slow in ((why.terms(name), slow_terms), (why.calls(name), slow_calls)):
            close(sum(share.gradient for share in shares), net[name].grad)
            expected = [gradient for gradient in slow if gradient is not None and gradient.any()]
            close([share.gradient for share in shares if share.gradient.any()], expected)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 3))


def penalty(model):
    return model[4].weight.square().sum()


def assert_sums(why, net, **tolerance):
    for name, p in net.named_parameters():
        for shares in (why.terms(name), why.calls(name)):
            torch.testing.assert_close(sum(share.gradient for share in shares), p.grad, **tolerance)


def test_terms_are_labelled_in_source_order_and_the_odd_ones_stand_out():
    net, x = network(), torch.randn(16, 4)
    with gradwhy.explain() as why:
        out = net(x)
        task = F.cross_entropy(out, x[:, :3].argmax(1))
        loss = out.mean().item() + 1e-6 * penalty(net) + task - 0.3 * task + out.detach().abs().sum()
        loss.backward()
    labels = ["out.mean().item()", "1e-6 * penalty(net)", "task", "0.3 * task", "out.detach().abs().sum()"]
    assert [share.label for share in why.terms("4.weight")] == labels
    assert {share.site.file for share in why.terms("4.weight")} == {"tests/api/test_explain.py"}
    rows = {label: next(line for line in str(why).splitlines() if line.startswith(f"  {label} ")) for label in labels}
    assert [rows[label].split()[-1] for label in labels] == ["inert", "drowned", "1.00", "opposes", "inert"]
    assert "143%" in rows["task"]
    assert "`task` is the mean of 16 values" in str(why)
    assert max(map(len, str(why).splitlines())) <= 80
    assert "<code>1e-6 * penalty(net)</code>" in why._repr_html_()


def test_calls_name_the_lines_that_differ_and_say_when_they_cancel():
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    a, p, n = torch.randn(3, 16, 4)
    with gradwhy.explain() as why:
        F.triplet_margin_loss(net(a), net(p), net(n)).backward()
    assert [share.label for share in why.calls("2.bias")] == ["net(a)", "net(p)", "net(n)"]
    assert "summed, not averaged" in str(why)
    assert "cancel to almost nothing for net.2.bias" in str(why)


def test_a_long_loop_is_folded_in_the_table_only():
    cell, state = nn.Linear(4, 4), torch.ones(4)
    with gradwhy.explain() as why:
        for _ in range(30):
            state = cell(state).tanh()
        state.sum().backward()
    assert len(why.calls("weight")) == 30
    assert "30 x cell(state)" in str(why)


def test_several_backwards_are_added_or_lost():
    net = network()
    net(torch.randn(8, 4)).square().sum().backward()
    with gradwhy.explain() as why:
        net(torch.randn(8, 4)).square().mean().backward()
    assert why.terms("0.weight")[0].label == "already in .grad"
    assert_sums(why, net)
    with gradwhy.explain() as why:
        for scale in (1, 2, 3):
            if scale < 3:
                net.zero_grad(set_to_none=False)
            (scale * net(torch.randn(8, 4)).square().mean()).backward()
    assert [line.split()[-1] for line in str(why).splitlines()[2:5]] == ["lost", "added", "added"]
    assert len(why.terms("0.weight")) == 2
    assert_sums(why, net)


def test_a_vector_loss_says_how_it_was_reduced():
    net = network()
    with gradwhy.explain() as why:
        net(torch.randn(8, 4)).square().backward(torch.ones(8, 3))
    assert "the sum of 24 values by the gradient passed to backward" in " ".join(str(why).split())
    assert_sums(why, net)


def test_memory_by_line():
    weight = nn.Parameter(torch.ones(1000))
    with gradwhy.explain() as why:
        large = (weight * torch.ones(1)).expand(500, 1000).exp()
        large[0].sin().sum().backward()
    first = str(why).partition("memory held for backward: 2.0 MB")[2].splitlines()[2]
    assert first.split()[-3:] == ["2.0", "MB", "1"]
    assert "exp()" in first


class Careless(torch.autograd.Function):
    """Expects its backward to run once."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor, ctx.scratch = factor, torch.ones_like(x)
        return x * factor

    @staticmethod
    def backward(ctx, gradient):
        result = ctx.scratch.mul_(gradient.mul_(ctx.factor)) + 0 * torch.rand(())
        del ctx.factor
        return result, None


def selective():
    return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


def hooked(net, x, log):
    net[0].weight.register_hook(lambda gradient: log.append("weight") or 2 * gradient)
    net[4].register_full_backward_hook(lambda *_: log.append("module"))
    net[0].bias.register_post_accumulate_grad_hook(lambda _: log.append("accumulated"))
    out = net(x)
    out.register_hook(lambda _: log.append("activation"))
    out.grad_fn.register_prehook(lambda _: log.append("node"))
    return out


def packed(net, x, log):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: log.append("unpack") or t):
        return net(x)


def autocast(net, x, _):
    with torch.autocast("cpu"):
        return (net(x) * net(x)).float()


WAYS = {
    "hooks": (hooked, "hooks, or averaging"),
    "custom function": (lambda net, x, _: Careless.apply(net(x), 3.0), None),
    "checkpoint": (lambda net, x, _: checkpoint(net, x, use_reentrant=False), None),
    "reentrant": (lambda net, x, _: net[4](checkpoint(net[1:4], net[0](x), use_reentrant=True)), "reentrant"),
    "selective": (lambda net, x, _: checkpoint(net, x, use_reentrant=False, context_fn=selective), "selective"),
    "saved-tensor hooks": (packed, "saved-tensor hooks"),
    "compiled": (lambda net, x, _: torch.compile(net, backend="aot_eager")(x), "compiled code"),
    "autocast": (autocast, None),
}


@pytest.mark.parametrize("way", WAYS)
def test_explaining_changes_nothing_and_says_what_is_missing(way):
    forward, missing = WAYS[way]

    def step(net, log):
        torch.manual_seed(1)
        optimizer = torch.optim.Adam(net.parameters())
        (forward(net, torch.randn(16, 4), log).square().mean() + 0.1 * penalty(net)).backward()
        optimizer.step()
        return [*net.state_dict().values(), *(p.grad for p in net.parameters()), torch.get_rng_state()]

    net, bare_log, log = network(), [], []
    expected = step(copy.deepcopy(net), bare_log)
    with gradwhy.explain() as why:
        actual = step(net, log)
    assert all(map(torch.equal, actual, expected))
    assert log == bare_log
    assert_sums(why, net, rtol=1e-3, atol=1e-5)
    assert [missing in note for note in why.notes] == ([True] if missing else [])
    assert why.terms("4.weight")[1].label == "0.1 * penalty(net)"


def test_bad_input():
    net = network()
    with pytest.raises(ValueError, match="no backward ran"), gradwhy.explain():
        net(torch.randn(8, 4))
    with gradwhy.explain(keep="4.*") as why:
        net(torch.randn(8, 4)).sum().backward()
    with pytest.raises(KeyError, match=r"nearest are net\.4\.weight"):
        why.terms("4.wieght")
    with pytest.raises(ValueError, match="not kept"):
        why.calls("0.weight")


def test_the_command_explains_the_first_update_that_has_a_gradient(tmp_path):
    write(tmp_path, "for n in range(30): step(fault=n < 2)")
    result = command(tmp_path, "run", "--explain", "--json", "report.json", "train.py")
    explanation = report(tmp_path)["explanation"]
    (backward,) = explanation["backwards"]
    assert (result.returncode, backward["terms"][0]["whole"]["name"]) == (0, "loss")
    assert backward["terms"][0]["whole"]["share"] == pytest.approx(1)
    assert "explaining step 1\n" in result.stderr  # the two steps with no gradient updated nothing


GAN = """
maker, judge = nn.Linear(2, 2), nn.Linear(2, 1)
optimizers = [torch.optim.Adam(net.parameters()) for net in (maker, judge)]
for step in range(20):
    fake = maker(torch.randn(8, 2))
    for optimizer, loss in zip(optimizers[::-1], [lambda: judge(fake.detach()).exp(), lambda: -judge(fake)]):
        optimizer.zero_grad()
        ((step >= {start}) * loss().mean()).backward()
        optimizer.step()
print([p.tolist() for p in maker.parameters()])
"""


@pytest.mark.parametrize("start, explained", [(0, 0), (3, 3), (99, 0)])
def test_a_whole_update_is_explained_and_the_run_is_the_same(start, explained):
    outcome = run_source(GAN.format(start=start), explain=True)
    explanation = outcome.report.explanation
    assert (explanation.step, len(explanation.backwards), explanation.notes) == (explained, 2, [])
    assert outcome.stdout == run_source(GAN.format(start=start), watched=False).stdout
    assert "gradient by term" in html.page(outcome.report, None)


def test_running_out_of_memory_shows_the_largest_holders():
    source = """
        net = nn.Linear(100, 1000)
        outputs = [net(torch.randn(500, 100)).tanh() for _ in range(10)]
        outputs[0].repeat(2**20, 2**20)
    """
    outcome = run_source(source)
    assert "allocate memory" in outcome.error
    assert [(holder.site.text[-6:], holder.size) for holder in outcome.report.out_of_memory] == [
        ("tanh()", 20_000_000),
        (" 100))", 2_000_000),
    ]
    assert "memory ran out" in terminal.render(outcome.report)
