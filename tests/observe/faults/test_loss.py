"""Mistakes in the loss, and in what its curve shows, each beside the healthy code that looks like it."""

import pytest
from answers import check_faulty, check_healthy
from harness import run_source
from loops import classifier, regression

SGD = "torch.optim.SGD(net.parameters(), lr={})"
ONE_CLASS = "y = (y == 0).float()[:, None]"
BY_HAND = "for p in net.parameters(): p.data {}= 0.05 * p.grad"
SEQUENCE = "x, y = x.view(8, 4, 8), y.view(8, 4)"
HUGE = "x = 300 * x"

MISMATCH = {
    "softmax": (classifier(last="nn.Softmax(1)"), "Softmax"),
    "softmax and a view": (classifier("F.cross_entropy(out.float().view(-1, 4), y)", last="nn.Softmax(1)"), "Softmax"),
    "sigmoid": (classifier(last="nn.Sigmoid()"), "Sigmoid"),
    "relu": (classifier(last="nn.ReLU(inplace=True)"), "inplace"),
    "mean of softmaxes": (classifier("F.cross_entropy((out.softmax(1) + (2 * out).softmax(1)) / 2, y)"), "loss ="),
    "two softmaxes": (classifier("F.nll_loss(out.log_softmax(1), y)", last="nn.Softmax(1)"), "Softmax"),
    "by hand": (classifier("-out.log_softmax(1)[range(32), y].mean()", last="nn.Softmax(1)"), "Softmax"),
    "logsumexp": (classifier("(out.logsumexp(1) - out[range(32), y]).mean()", last="nn.Softmax(1)"), "Softmax"),
    "sigmoid in logits": (
        classifier("F.binary_cross_entropy_with_logits(out, y)", 1, last="nn.Sigmoid()", before=ONE_CLASS),
        "Sigmoid",
    ),
    "two sigmoids": (classifier("nn.BCELoss()(out.sigmoid(), y)", 1, last="nn.Sigmoid()", before=ONE_CLASS), "Sigmoid"),
    "scores in nll": (classifier("F.nll_loss(out, y)"), "nll_loss"),
    "probabilities in nll": (classifier("F.nll_loss(out, y)", last="nn.Softmax(1)"), "Softmax"),
    "softmax over the batch": (classifier("F.nll_loss(out, y)", last="nn.LogSoftmax(0)"), "LogSoftmax"),
    "scores in kl": (classifier("F.kl_div(out, F.one_hot(y, 4).float(), reduction='batchmean')"), "kl_div"),
    "scores as targets": (classifier("F.cross_entropy(out, x[:, :4])"), "cross_entropy"),
    "labels of -1": (classifier("F.binary_cross_entropy_with_logits(out, 2 * y - 1)", 1, before=ONE_CLASS), "loss ="),
    "classes last": (classifier(before=SEQUENCE), "cross_entropy"),
    "one-hot last": (
        classifier("F.cross_entropy(out, F.one_hot(y, 4).float())", before="x, y = x.view(4, 8, 8), y.view(4, 8)"),
        "cross_entropy",
    ),
}
FAULTS = {
    **{name: (source, "loss-input-mismatch", at) for name, (source, at) in MISMATCH.items()},
    "sigmoid on values": (regression(last="nn.Sigmoid()"), "unreachable-target", "Sigmoid"),
    "softplus by hand": (regression("(out - y).abs().mean()", last="nn.Softplus()"), "unreachable-target", "Softplus"),
    "tanh on large values": (regression(last="nn.Tanh()", before="y = 5 * y"), "unreachable-target", "Tanh"),
    "column and vector": (regression("F.l1_loss(out, y[:, 0])"), "loss-broadcast", "l1_loss"),
    "vector and column": (regression("((out.squeeze() - y) ** 2).mean()"), "loss-broadcast", "squeeze"),
    "weights of samples": (regression("((out - y) ** 2 * x[:, 0].abs()).mean()"), "loss-broadcast", "abs"),
    "bootstrapped target": (
        regression("F.mse_loss(out, target)", before="target = y[:, 0] + 0.9 * net(x).detach()"),
        "loss-broadcast",
        "target = y",
    ),
    "column and vector, late": (
        regression("((out - y) ** 2).mean()", before="y = y[:, 0] if step >= 300 else y", steps=700),
        "loss-broadcast",
        "loss =",
    ),
    "all ignored": (classifier(before="y = torch.full_like(y, -100)"), "no-targets", "cross_entropy"),
    "all masked": (
        classifier("kept.sum() / mask.sum().clamp(min=1)", before="mask = y > 9").replace(
            "    loss =", "    kept = F.cross_entropy(out, y, reduction='none') * mask\n    loss ="
        ),
        "no-targets",
        "* mask",
    ),
    "one class": (classifier(before="y = y // 4"), "no-targets", "cross_entropy"),
    "one value": (regression(before="y = (y / 1000).round()"), "no-targets", "mse_loss"),
    "a minus sign": (classifier("-F.cross_entropy(out, y)"), "loss-rising", "-F."),
    "no minus sign": (classifier("out.log_softmax(1).gather(1, y[:, None]).mean()"), "loss-rising", "gather"),
    "until it overflows": (regression("-F.mse_loss(out, y)", optimizer=SGD.format(0.02)), "loss-rising", "-F."),
    "adding the gradient": (classifier(step=BY_HAND.format("+"), steps=40), "loss-rising", "p.data +="),
    "shuffled inputs": (regression(before="x = x[torch.randperm(32)]"), "not-improving", "mse_loss"),
    "shuffled, by hand": (
        regression("(out - y).square().mean()", before="x = x.roll(1, 0)"),
        "not-improving",
        "square",
    ),
    "a tiny rate": (regression(optimizer="torch.optim.Adam(net.parameters(), lr=1e-7)"), "not-improving", "mse_loss"),
    "a drowning penalty": (
        regression("F.mse_loss(out, y) + 30 * sum(p.square().sum() for p in net.parameters())", steps=400),
        "not-improving",
        "mse_loss",
    ),
}

HEALTHY = {
    "log_softmax": classifier(last="nn.LogSoftmax(1)"),
    "log of softmax": classifier("F.nll_loss((out + 1e-8).log(), y)", last="nn.Softmax(1)"),
    "focal": classifier("F.nll_loss((1 - out.exp()) ** 2 * out, y)", last="nn.LogSoftmax(1)"),
    "nll as a gather": classifier("-(-F.nll_loss(out, y, reduction='none')).log().mean()", last="nn.Softmax(1)"),
    "distillation": classifier("F.kl_div((out / 2).log_softmax(1), x[:, :4].softmax(1), reduction='batchmean')"),
    "log targets": classifier("F.kl_div(out.log_softmax(1), x[:, :4].log_softmax(1), log_target=True)"),
    "classes moved": classifier("F.cross_entropy(out.transpose(1, 2), y)", before=SEQUENCE),
    "spans": classifier(outputs=2, before="x = x.view(8, 4, 8); y = x[..., :2].argmax(1)"),
    "noisy labels": classifier("F.binary_cross_entropy_with_logits(out, 1.1 * y - 0.05)", 1, before=ONE_CLASS),
    "ranking": regression("F.binary_cross_entropy_with_logits(out - net(x - slope.T), torch.ones(32, 1))"),
    "a rare class": classifier(before="y = y * 0; y[0] = int(step % 45 == 44)", steps=200),
    "sorted classes": classifier(before="y = y * 0 + step // 50; x = centres[y] + x / 9", steps=200),
    "sigmoid on noisy pixels": regression(last="nn.Sigmoid()", before="y = (9 * y).sigmoid() + x[:, :1] / 30"),
    "relu on sizes": regression(last="nn.ReLU()", before="y = y.abs()", setup="net[2].bias.data.fill_(1)"),
    "all pairs": regression("F.softplus(-(out - out[:, 0]) * (y - y[:, 0]).sign()).mean()"),
    "nearest neighbours": regression("(out - y[:, 0]).abs().min(1).values.mean()"),
    "energy distance": regression("2 * (out - y[:, 0]).abs().mean() - (out - out[:, 0]).abs().mean()"),
    "as many samples as quantiles, now and then": regression(
        "((out - y) * torch.tensor([0.2, 0.4, 0.6, 0.8])).abs().mean()",
        before="x, y = (x[:4], y[:4]) if step > 30 and step % 3 == 0 else (x, y)",
        steps=700,
    ),
    "as many samples as quantiles, in the end": regression(
        "((out - y) * torch.linspace(0.1, 0.9, 16)).abs().mean()",
        before="x, y = (x[:16], y[:16]) if step >= 400 else (x, y)",
        steps=700,
    ),
    "a harmless sum": regression("((out - y).square() + x[:, 0].abs()).mean()"),
    "subtracting the gradient": classifier(step=BY_HAND.format("-")),
    "maximised likelihood": classifier(
        "-F.cross_entropy(out, y)", optimizer="torch.optim.Adam(net.parameters(), 0.01, maximize=True)"
    ),
    "a harder and harder task": regression(before="y = y + step / 150 * torch.randn_like(y)"),
    "a new task, which is learned too": classifier(before="y = (y + step // 300) % 4", steps=450),
    "a late task with a weak signal": regression(before="y = y + (step > 300) * 2 * torch.randn_like(y)", steps=500),
    "a short time at chance": classifier(before="x = x if step < 300 else x.roll(1, 0)", steps=360),
    "a weak signal": regression(before="y = x[:, :1] / 2 + torch.randn_like(y)", steps=400),
    "a short run at chance": classifier(before="x = torch.randn_like(x)", steps=60),
    "one picture": regression(outputs=9, before="x, y = torch.ones(1, 8), torch.arange(9.0)[None] / 9"),
    "a slow start": classifier(optimizer=SGD.format(0.002)),
    "a warm-up": classifier(before="optimizer.param_groups[0]['lr'] = 1e-8 * step"),
    "a rate finder": regression(
        optimizer=SGD.format(0), before="optimizer.param_groups[0]['lr'] = 1e-6 * 1.15**step", steps=100
    ),
}


@pytest.mark.parametrize("source, code, at", FAULTS.values(), ids=FAULTS)
def test_fault(source, code, at, opening):
    check_faulty(run_source(source, **opening), [code], [at])


@pytest.mark.parametrize("source", HEALTHY.values(), ids=HEALTHY)
def test_healthy(source, opening):
    check_healthy(run_source(source, **opening))


JUMP = "schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [300], gamma=500)"
DIVERGING = {
    "to NaN": (regression(optimizer=SGD.format(2)), "SGD", "lower the rate"),
    "to dead units": (regression(optimizer="torch.optim.Adam(net.parameters(), lr=10)"), "Adam", "lower the rate"),
    "for a few steps": (regression(optimizer=SGD.format(0.9), last="nn.LeakyReLU(0.9)", steps=7), "SGD", "lower the"),
    "by hand": (regression(step=BY_HAND.format("-").replace("0.05", "3")), "p.data", "lower the rate"),
    "after a jump": (
        regression(optimizer=SGD.format(0.01), setup=JUMP, step="optimizer.step(); schedule.step()", steps=400),
        "MultiStepLR",
        "keep the rate near 0.01",
    ),
    "after a jump by hand": (
        regression(optimizer=SGD.format(0.01), before="if step == 300: optimizer.param_groups[0]['lr'] = 5", steps=400),
        "['lr'] = 5",
        "keep the rate near 0.01",
    ),
    "after a jump by one of two lines": (
        regression(
            optimizer=SGD.format(0.01),
            setup="log, group = {}, optimizer.param_groups[0]",
            before="group['lr'] *= 500 if step == 300 else 1; log['lr'] = group['lr']",
            steps=400,
        ),
        "SGD",
        "keep the rate near 0.01",
    ),
    "on large inputs": (regression(optimizer=SGD.format(0.01), before=HUGE), "net(x)", "standardise the inputs"),
    "on large targets": (regression(optimizer=SGD.format(0.01), before="y = 1e4 * y"), "mse_loss", "the targets"),
}


@pytest.mark.parametrize("source, at, fix", DIVERGING.values(), ids=DIVERGING)
def test_divergence_is_blamed_on_the_rate_or_the_scale(source, at, fix):
    outcome = run_source(source, opening_ops=0)
    check_faulty(outcome, ["non-finite", "zero-gradient", "not-improving"], [at])
    assert "diverges" in outcome.alarms[0].message
    assert fix in outcome.alarms[0].fix


@pytest.mark.parametrize("start, steps", [(130, 250), (800, 1000)])
def test_a_loss_that_goes_back_to_the_constant_late_in_the_run(start, steps):
    outcome = run_source(classifier(before=f"x = x if step < {start} else x.roll(1, 0)", steps=steps))
    check_faulty(outcome, ["not-improving"], ["cross_entropy"])
    assert f"near step {start}" in outcome.alarms[0].notes[0]


def test_a_code_that_explains_a_flat_loss_is_the_only_one():
    check_faulty(run_source(regression("F.mse_loss(out, y[:, 0])", steps=400)), ["loss-broadcast"], ["mse_loss"])
    check_faulty(run_source(classifier(step="pass", steps=400)), ["step-missing"], ["backward", "Adam"])
