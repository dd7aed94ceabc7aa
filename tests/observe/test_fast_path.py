"""Steady steps are only counted. The evidence must be what the tracker would have gathered."""

import pytest
from harness import run_ranks, run_source
from stretches import count_fast_steps, no_fast_path, summary

LOOP = """
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)
for step in range(700):
    late, x = step >= 500, torch.randn(16, 4)
    h = net[1](net[0](x))
    {forward}
    loss = F.mse_loss(net[2](h), x[:, :1].sin()) + 0.01 * (h.square() * scale).sqrt().mean()
    {clear}
    loss.backward()
    {between}
    {step}
print(net[0].weight.tolist())
"""
PLAIN = {"forward": "", "clear": "optimizer.zero_grad()", "between": "", "step": "optimizer.step()"}
CLIP, ZERO = "nn.utils.clip_grad_norm_(net.parameters(), 1.0)", "optimizer.zero_grad(set_to_none=False)"
CHANGES = {
    "none": ({}, None),
    "cut": ({"forward": "h = h.detach() if late else h"}, "graph-cut"),
    "NaN in backward": ({"forward": "scale = 1 - late"}, "non-finite"),
    "NaN in forward": ({"forward": "scale = 1 - 2 * late"}, "non-finite"),
    "crash": ({"clear": "optimizer.zero_grad(); loss = loss.detach() if late else loss"}, "graph-cut"),
    "never cleared": ({"clear": "late or optimizer.zero_grad()"}, "grad-accumulating"),
    "cleared too late": ({"between": "late and optimizer.zero_grad()"}, "grad-cleared"),
    "no step": ({"step": "late or optimizer.step()"}, "step-missing"),
    "two steps": ({"step": "optimizer.step(); late and optimizer.step()"}, None),
    "rate of zero": ({"between": "optimizer.param_groups[0]['lr'] = 0.0 if late else 1e-3"}, "zero-learning-rate"),
    "replaced": ({"step": "optimizer.step()\n    if step == 500: net[2] = nn.Linear(8, 1)"}, "stale-parameter"),
    "event in backward": (
        {"forward": "late and h.register_hook(lambda g: net[0].weight.data.mul_(1) is None or None)"},
        None,
    ),
    "event before the step": ({"between": "step % 7 or net[0].requires_grad_(True)"}, None),
    "clipping": ({"between": CLIP}, None),
    "clipping too late": ({"step": f"optimizer.step(); {CLIP}"}, "clipping-ineffective"),
    "left switched off": ({"between": "torch.set_grad_enabled(not late)"}, "grad-disabled"),
    "zeroed": ({"clear": ZERO}, None),
    "zeroed and cut": ({"clear": ZERO, "forward": "h = h.detach() if late else h"}, "graph-cut"),
    "zeroed no longer": ({"clear": f"late or {ZERO}"}, "grad-accumulating"),
    "zeroed, with an event": ({"clear": ZERO, "between": "step % 7 or net[0].requires_grad_(True)"}, None),
    "event in the step": (
        {"between": "step == 500 and optimizer.register_step_post_hook(lambda *_: net[0].bias.data)"},
        None,
    ),
}


QUICK = ("cut", "NaN in backward", "event in backward", "zeroed and cut")


@pytest.mark.parametrize("name", [pytest.param(key, marks=[pytest.mark.slow] * (key not in QUICK)) for key in CHANGES])
def test_same_evidence(name):
    change, code = CHANGES[name]
    source = "scale = 1" + LOOP.format(**PLAIN | change)
    fast = run_source(source, opening_ops=0)
    assert [finding.code for finding in fast.alarms] == [code] * bool(code)
    assert summary(fast) == summary(run_source(source, opening_ops=0, sabotage=no_fast_path))


SMOOTH = """
table, net = nn.Embedding(3, 2), nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.Adam([{more}*net.parameters()], lr=1e-3, fused={fused})
scaler = torch.amp.GradScaler("cpu", enabled={scaled})
for step in range(560):
    x = torch.randn(16, 4)
    optimizer.zero_grad()
    out, rows = net(x), table(torch.tensor([int(step != 500), 2]))
    if step {when} 500:
        {spoilt}.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor(0), torch.nan))
    scaler.scale(F.mse_loss(out{hide}, x[:, :1].sin()){term}).backward()
    {between}
    scaler.step(optimizer)
    scaler.update()
"""
SPOILT = dict.fromkeys(["more", "hide", "term", "between"], "")
SPOILT |= {"when": "==", "spoilt": "out", "scaled": False, "fused": False}
UNREAD = {
    "handed on to the next loss": {},
    "hidden from the next loss": {"hide": ".nan_to_num()"},
    "taken out": {"when": ">=", "between": "for p in net.parameters(): p.grad.nan_to_num_()"},
    "before another backward": {"between": "net(x).abs().mean().backward()"},
    "in a row that is not used again": {"more": "table.weight, ", "spoilt": "rows", "term": " + (rows * rows).mean()"},
    "in steps that a scaler skips": {"when": ">=", "scaled": True},
    "in steps that a fused optimizer skips": {"when": ">=", "scaled": True, "fused": True},
}
UNREAD["taken out before a scaler sees it"] = UNREAD["taken out"] | {"scaled": True}


@pytest.mark.parametrize("name", [pytest.param(key, marks=[pytest.mark.slow] * bool(UNREAD[key])) for key in UNREAD])
def test_a_nan_from_a_smooth_graph_is_blamed_on_its_own_backward_and_step(name):
    source = SMOOTH.format(**SPOILT | UNREAD[name])
    fast, slow = (run_source(source, opening_ops=0, sabotage=how) for how in (None, no_fast_path))
    assert [finding.code for finding in fast.alarms] == ["step-skipped" if "skips" in name else "non-finite"]
    assert fast.processes[0].origin.step == 500
    assert fast.alarms[0].since == (502 if "fused" in name else 500)  # its skips only show in the samples that follow
    assert len({(each.alarms[0].message, each.alarms[0].site.line, each.alarms[0].since) for each in (fast, slow)}) == 1


def test_a_run_may_end_just_after_a_scaler_has_found_its_scale():
    source = """
    net = nn.Linear(4, 1)
    optimizer, scaler = torch.optim.Adam(net.parameters()), torch.amp.GradScaler("cpu")
    for step in range(135):
        optimizer.zero_grad()
        out = net(x := torch.randn(16, 4))
        if 80 <= step < 134:
            out.register_hook(lambda gradient: gradient * torch.inf)
        scaler.scale(F.mse_loss(out, x[:, :1])).backward()
        scaler.step(optimizer)
        scaler.update(1.0)
    """
    outcome = run_source(source, opening_ops=0)
    assert all(weight.overflow.holds for weight in outcome.evidence.parameters.values())  # no sample saw the last step
    assert outcome.alarms == []


def test_a_direct_call_of_autograd_is_seen_after_a_fast_backward_has_raised():
    source = """
    net = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for step in range(300):
        optimizer.zero_grad()
        loss = net(torch.randn(16, 4)).square().mean()
        step == 200 and loss.register_hook(lambda _: 1 / 0)
        try:
            loss.backward()
        except ZeroDivisionError:
            torch.autograd.backward(net(torch.randn(16, 4)).square().mean())
        optimizer.step()
    """
    assert run_source(source, opening_ops=0).processes[0].backwards == 301


@pytest.mark.parametrize("check", ["reads_unscaled", "begins_backward", "_has_reached_the_same", "begins_step"])
def test_what_a_signal_handler_raises_in_a_check_reaches_the_script(check):
    source = f"""
    import signal, sys
    def time_out(*_):
        raise TimeoutError
    def strike(frame, event, _):
        if event == "c_call" and frame.f_code.co_name == {check!r}:
            signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, time_out)
    net = nn.Linear(4, 1)
    optimizer, scaler = torch.optim.SGD(net.parameters(), lr=0.01), torch.amp.GradScaler("cpu", init_scale=2.0)
    for step in range(150):
        optimizer.zero_grad()
        step == 100 and sys.setprofile(strike)
        try:
            scaler.scale(F.mse_loss(net(x := torch.randn(64, 4)), x[:, :1]).sqrt()).backward()
            optimizer.step()
        except TimeoutError:
            print("caught")
    """
    outcome = run_source(source, opening_ops=0)
    assert (outcome.stdout, outcome.evidence.failures, outcome.evidence.steps) == ("caught\n", [], 149)


NETS = """
def mlp(outputs):
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs))
    return net, torch.optim.Adam(net.parameters(), lr=1e-2)
def error(net, scale=1.0):
    x = torch.randn(16, 4)
    return F.mse_loss(net(x), x[:, :1].sin()) * scale
(net, optimizer), (generator, other) = mlp(1), mlp(4)
scaler, scheduler = torch.amp.GradScaler("cpu"), None
for step in range(500):
    late = step > 350
"""
CYCLES = {
    "accumulation, a scaler and a scheduler": """
    scheduler = scheduler or torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=500)
    for _ in range(3):
        scaler.scale(error(net, 1e38 if step == 400 else 1 / 3)).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    scheduler.step()""",
    "a critic that steps thrice for each time of its generator": """
    for _ in range(3):
        optimizer.zero_grad()
        net(torch.randn(8, 4)).sub(1).square().mean().backward()
        net(generator(torch.randn(8, 4)).detach()).square().mean().backward()
        optimizer.step()
    other.zero_grad()
    fake = generator(torch.randn(8, 4))
    net(fake.detach() if late else fake).sub(1).square().mean().backward()
    other.step()""",
    "two optimizers for one loss, and validation": """
    error(lambda x: net(generator(x))).backward(retain_graph=True)
    for each in (optimizer, other):
        each.step()
        each.zero_grad()
    if step % 25 == 0:
        with torch.no_grad():
            error(net.eval())
        net.train()""",
    "a closure": """
    def closure():
        loss = error(net)
        optimizer.zero_grad()
        step % 97 or net[0].requires_grad_(True)
        loss.backward()
        step % 89 or net[0].requires_grad_(True)
        return loss
    optimizer.step(closure=closure)""",
    "a layer that is never used": """
    step or optimizer.add_param_group({"params": generator.parameters()})
    error(net).backward()
    optimizer.step()
    net.zero_grad(set_to_none=late)""",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CYCLES)
def test_any_cycle_takes_the_fast_path_and_gives_the_same_evidence(name):
    source = NETS + CYCLES[name]
    fast, slow = (run_source(source, opening_ops=0, sabotage=how) for how in (count_fast_steps, no_fast_path))
    assert fast.error is None and sum(map(int, fast.stdout.split())) > fast.report.steps / 2
    assert summary(fast)[0] == summary(slow)[0]


@pytest.mark.slow
def test_so_do_ranks():
    loop = """
    ranked = ranked if step else nn.parallel.DistributedDataParallel(net)
    with ranked.no_sync():
        error(ranked).backward()
    error(ranked).backward()
    optimizer.step()
    optimizer.zero_grad()"""
    fast, slow = (run_ranks(NETS + loop, opening_ops=0, sabotage=how) for how in (count_fast_steps, no_fast_path))
    assert fast.error is None and sum(map(int, fast.stdout.split())) > fast.report.steps  # of two ranks
    assert summary(fast)[0] == summary(slow)[0]


@pytest.mark.parametrize(
    "change", [{}, {"between": CLIP}, {"clear": ZERO}, {"forward": "with torch.no_grad(): h.std()"}], ids=str
)
def test_most_steps_of_a_common_loop_take_the_fast_path(change):
    source = "scale = 1" + LOOP.format(**PLAIN | change)
    *stretches, _ = run_source(source, opening_ops=0, sabotage=count_fast_steps).stdout.splitlines()
    assert sum(int(line) for line in stretches if line.isdigit()) > 500
