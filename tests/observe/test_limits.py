"""Runs that are cut short, faults on steps that were not traced, and evidence that must not grow."""

import pytest
from answers import answer, check_answer, check_faulty, check_healthy
from harness import run_case, run_source
from paths import CASES

from gradwhy import store
from gradwhy.observe import schedule

TORCH_CASES = CASES / "torch"
LOOP = """
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)
for step in range({steps}):
    x = torch.randn(16, 4)
    out = net(x)
    late = step >= {start}
    loss = F.mse_loss(out, x[:, :1])
    {fault}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def late(fault, steps=900, start=777, **options):
    return run_source(LOOP.format(fault=fault, steps=steps, start=start), **options)


def test_a_late_nan_in_forward_is_found_without_a_trace():
    outcome = late("loss = loss - 0.01 * torch.log((out.square() + 1) * (1 - late)).mean() + out.exp().mean()")
    check_faulty(outcome, ["non-finite"], ["torch.log"])
    assert (outcome.alarms[0].site.text[:9], outcome.alarms[0].since) == ("torch.log", 777)


def test_a_late_nan_in_backward_is_named_as_likely_and_confirmed_by_a_rerun():
    fault = "loss = loss + (out.square() * (1 - late)).sqrt().mean()"
    guessed, traced = late(fault), late(fault, trace_from=777)
    for outcome in (guessed, traced):
        check_faulty(outcome, ["non-finite"], ["sqrt"])
    assert "--trace-from 777" in guessed.alarms[0].notes[0]
    assert not traced.alarms[0].notes


def test_a_late_crash_says_how_to_find_its_line():
    fault = "loss = loss.detach() if late else loss"
    assert "--trace-from 777" in late(fault).alarms[0].fix
    check_faulty(late(fault, trace_from=777), ["graph-cut"], ["loss.detach()"])


@pytest.mark.slow
def test_a_zero_gradient_is_found_when_the_looks_are_at_their_sparsest():
    fault = "loss = F.mse_loss(out.sign(), x[:, :1]) if late else loss"
    check_faulty(late(fault, steps=12_300, start=12_000), ["zero-gradient"], ["out.sign()"])


def test_a_late_inert_term_is_found():
    outcome = late("loss = loss + (0.1 * net[0].weight.norm().item() if late else 0)", steps=2500, start=1500)
    check_faulty(outcome, ["inert-loss-term"], [".item()"])


def test_a_term_that_is_inert_only_during_warm_up_is_no_fault():
    check_healthy(late("loss = loss + (out if late else out.detach()).abs().mean()", steps=300, start=40))


def test_a_fault_in_compiled_code_is_a_symptom_with_no_made_up_line():
    source = LOOP.format(fault="", steps=12, start=0).replace(
        "out = net(x)", "out = torch.compile(lambda x: net[2](net[0](x).detach()), backend='aot_eager')(x)"
    )
    (finding,) = run_source(source).alarms
    assert "cause was not seen" in finding.message
    assert "torch.compile" in finding.notes[0]


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize(
    "name",
    ["ok-gan-detach", "ok-lora-zero-init", "ok-warmup-decay", "ok-amp-fp16-scaler", "ok-moe-rare-expert", "ok-wgan-gp"],
)
def test_a_healthy_run_that_is_stopped_early_raises_no_alarm(name, steps):
    outcome = run_case(TORCH_CASES / name, steps=steps)
    assert (outcome.alarms, outcome.report.steps) == ([], steps)


@pytest.mark.parametrize("name", ["seed-sign-loss", "variable-between-stages", "blocks-in-plain-list"])
def test_a_fault_shows_within_three_steps(name):
    expected = answer(TORCH_CASES / name)
    check_faulty(run_case(TORCH_CASES / name, steps=3), expected["codes"], expected["at"], expected["stuck"])


@pytest.mark.parametrize(
    "churn",
    [
        "loss = loss + nn.Linear(1, 1)(out).mean()",
        "twin = copy.deepcopy(net); sgd = torch.optim.SGD(twin.parameters()); twin(x).sum().backward(); sgd.step()",
    ],
)
def test_evidence_does_not_grow_with_the_run(churn):
    short, long = (len(store.encode(late(churn, steps=steps).evidence)) for steps in (100, 400))
    assert long < 1.3 * short


IRREGULAR = {
    "gan": """
generator, critic = nn.Linear(4, 2), nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
optimizers = [torch.optim.Adam(net.parameters(), lr=1e-3) for net in (critic, generator)]
for step in range(500):
    fake, real = generator(torch.randn(16, 4)), torch.randn(16, 2) + 2
    optimizers[0].zero_grad()
    (F.softplus(critic(fake.detach())) + F.softplus(-critic(real))).mean().backward()
    optimizers[0].step()
    optimizers[1].zero_grad()
    F.softplus(-critic(fake)).mean().backward()
    optimizers[1].step()
""",
    "experts": """
net = nn.ModuleList(nn.Linear(4, 1) for _ in range(16))
optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)
for step in range(1000):
    x, chosen = torch.randn(16, 4), torch.multinomial(0.8 ** torch.arange(16.0), 2)
    optimizer.zero_grad()
    F.mse_loss(sum(net[index](x) for index in chosen), x[:, :1].sin()).backward()
    optimizer.step()
""",
}


@pytest.mark.parametrize("name", IRREGULAR)
def test_an_irregular_loop_does_not_stay_traced(name):
    def print_traced_passes(observer):
        plan = observer.plan_trace
        observer.plan_trace = lambda *graph: (plan(*graph), observer.tracing and print(observer.evidence.time))

    outcome = run_source(IRREGULAR[name], opening_ops=0, sabotage=print_traced_passes)
    check_healthy(outcome)
    assert 0 < sum(int(line) > 500 for line in outcome.stdout.split()) <= 8


def test_a_fault_in_one_trial_of_a_sweep_is_not_forgotten():
    trial = LOOP.format(fault="loss = F.mse_loss(out.round() if trial == 22 else out, x[:, :1])", steps=12, start=0)
    outcome = run_source("for trial in range(25):" + trial.replace("\n", "\n    "))
    check_faulty(outcome, ["zero-gradient"], ["out.round()"])
    assert len(outcome.statuses) == 100


def test_a_model_that_is_built_for_every_step_is_not_learning():
    outcome = run_source("for _ in range(30):" + LOOP.format(fault="", steps=1, start=0).replace("\n", "\n    "))
    check_faulty(outcome, ["optimizer-recreated"], ["optimizer = "])


@pytest.mark.parametrize("name, code", [("net", "stale-parameter"), ("other", "not-in-optimizer")])
def test_a_second_model_with_the_first_optimizer(name, code):
    first = LOOP.format(fault="", steps=30, start=0)
    second = first.replace("optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)", "").replace("8", "6")
    outcome = run_source(first + second.replace("net", name))
    assert [(finding.code, len(finding.parameters)) for finding in outcome.alarms] == [(code, 4)]


@pytest.mark.parametrize("update", ["with torch.no_grad(): w = w - 0.1 * w.grad", "w = (w - 0.1 * w.grad).detach()"])
def test_a_rebound_weight_is_named_when_backward_raises(update):
    source = (
        f"w = torch.randn(3, requires_grad=True)\nfor _ in range(9):\n    w.square().sum().backward()\n    {update}"
    )
    check_faulty(run_source(source), ["update-lost"], ["w - 0.1"])


def test_the_first_steps_of_a_long_warm_up_raise_no_alarm():
    warm_up = "optimizer.param_groups[0]['lr'] = 1e-9 * (step + 1)"
    assert not run_source(LOOP.format(fault=warm_up, steps=100, start=0), steps=20).alarms


def as_if_huge(_):
    schedule.MANY_TENSORS, schedule.TENSORS_PER_PASS = 0, 1


@pytest.mark.parametrize("name", ["ok-private-microbatch-clipping", "saliency-probe-clears-accumulation"])
def test_accumulation_is_judged_rightly_if_the_trace_ends_before_the_first_step(name):
    case = TORCH_CASES / name
    check_answer(case, run_case(case, sabotage=as_if_huge))


@pytest.mark.parametrize("late", [101, 117])
def test_batches_that_are_cleared_away_late_in_a_run_are_all_counted(late):
    source = f"""
    net = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
    for step in range(220):
        for x in torch.randn(4, 8, 4):
            if step >= {late}:
                net.weight.grad = net.bias.grad = None
            F.mse_loss(net(x), x[:, :1] + torch.randn(8, 1) / 4).backward()
        optimizer.step()
        optimizer.zero_grad()
    """
    outcome = run_source(source, opening_ops=0)
    check_faulty(outcome, ["grad-cleared"], ["net.bias.grad = None"])
    assert "3 of its 4 batches" in outcome.alarms[0].message


def test_a_parameter_that_is_made_by_keyword_is_followed_too():
    case = TORCH_CASES / "hypernet-parameter-wrap"
    source = (case / "train.py").read_text()
    assert "nn.Parameter(flat" in source
    outcome = run_source(source.replace("nn.Parameter(flat", "nn.Parameter(data=flat"))
    check_faulty(outcome, answer(case)["codes"], ["nn.Parameter(data=flat"])


def test_a_late_trace_does_not_take_an_old_tensor_for_the_value_that_came_back():
    (finding,) = run_case(TORCH_CASES / "seed-numpy-encode", opening_ops=0).alarms
    assert [mark.site.text for mark in finding.related] == ["torch.tensor(encoded, requires_grad=True)"]


def test_gradients_that_are_kept_for_an_update_by_hand_and_zeroed_by_the_model():
    source = """
    net = nn.Linear(4, 1)
    for _ in range(20):
        net(torch.randn(8, 4)).square().mean().backward()
        gradients = [p.grad for p in net.parameters()]
        net.zero_grad(set_to_none=False)
        for p, gradient in zip(net.parameters(), gradients):
            p.data -= 0.05 * gradient
    """
    (finding,) = run_source(source).alarms
    assert (finding.code, finding.site.text) == ("grad-cleared", "net.zero_grad(set_to_none=False)")
