"""Loads that do nothing, loads that are undone, untrained twins and frozen new heads, with their look-alikes."""

import textwrap

import pytest
from answers import check_faulty, check_healthy
from harness import run_source
from selection import mostly_slow

SETUP = """
x = torch.randn(64, 6)
y = x[:, :2] * x[:, 2:4] + 2
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 12), nn.Tanh())
        self.head = nn.Linear(12, 2)
    def forward(self, x):
        return self.head(self.body(x))
def train(net, steps=12, goal=lambda: y, then=lambda: None):
    optimizer = torch.optim.Adam([p for p in net.parameters() if p.requires_grad], lr=0.03)
    for _ in range(steps):
        optimizer.zero_grad()
        F.mse_loss(net(x), goal()).backward()
        optimizer.step()
        then()
@torch.no_grad()
def score(net):
    net.eval()
    loss = F.mse_loss(net(x), y).item()
    net.train()
    return loss
def reset(layer):
    if isinstance(layer, nn.Linear):
        layer.weight.data.normal_(0, 0.1)
state = {k: torch.randn_like(v) / 3 for k, v in Net().state_dict().items()}
wrapped = {"module." + k: v for k, v in state.items()}
model = Net()
"""
# With a part of what the finding must say.
FAULTY = {
    "module": (
        "model.load_state_dict(wrapped, strict=False)  # here\ntrain(model)",
        "take the prefix `module.`, which `DataParallel`",
    ),
    "compiled": (
        "model.load_state_dict({'_orig_mod.' + k: v for k, v in state.items()}, False)  # here\ntrain(model)",
        "`torch.compile`",
    ),
    "into a wrapper": (
        "nn.DataParallel(model).load_state_dict(state, strict=False)  # here\ntrain(model)",
        "put the prefix `module.`",
    ),
    "the whole checkpoint": (
        "model.load_state_dict({'epoch': 3, 'model': state}, strict=False)  # here\ntrain(model)",
        "`['model']` entry",
    ),
    "only the head": (
        """model.load_state_dict({k.replace("body", "features"): v for k, v in state.items()}, strict=False)  # here
        train(model)""",
        "change the prefix `features.` of the keys to `body.`",
    ),
    "other names": (
        "model.load_state_dict({f'w{i}': v for i, v in enumerate(state.values())}, False)  # here\ntrain(model)",
        "keys like `w0`",
    ),
    "a swallowed error": (
        """import contextlib
        with contextlib.suppress(RuntimeError):
            model.load_state_dict(wrapped)  # here
        train(model)""",
        "it raised an error",
    ),
    "a filter that lets nothing through": (
        """torch.save({"state_dict": wrapped}, "a.pt")
        own = model.state_dict()
        own.update({k: v for k, v in torch.load("a.pt")["state_dict"].items() if k in own})
        model.load_state_dict(own)  # here
        train(model)""",
        "take the prefix `module.`",
    ),
    "the best model at the end": (
        """train(model)
        best = Net()
        best.load_state_dict(nn.DataParallel(model).state_dict(), strict=False)  # here
        score(best)""",
        "none of the 6 parameters of `best`",
    ),
    "a later load of the best weights does not make up for it": (
        """model.load_state_dict(wrapped, strict=False)  # here
        train(model)
        model.load_state_dict(copy.deepcopy(model.state_dict()))""",
        "none of the 6",
    ),
    "a resumption on top of a good load": (
        """model.load_state_dict(copy.deepcopy(state))
        model.load_state_dict(wrapped, strict=False)  # here
        train(model)""",
        "none of the 6",
    ),
    "apply": ("model.load_state_dict(state)\nmodel.apply(reset)  # here\ntrain(model)", "3 of 3 loaded layers"),
    "a loop of initialisers, late in a run": (
        """train(Net(), 300)
        model.load_state_dict(state)
        for p in model.parameters():
            if p.dim() > 1:
                nn.init.orthogonal_(p)  # here
        train(model)""",
        "3 of 3 loaded layers",
    ),
    "reset_parameters": (
        """model.body.load_state_dict({k[5:]: v for k, v in state.items() if "body" in k})
        for layer in (model.body[0], model.body[2], model.head):
            layer.reset_parameters()  # here
        train(model)""",
        "2 of 2 loaded layers",
    ),
    "an average that is never updated": (
        "average = copy.deepcopy(model)  # here\ntrain(model, then=lambda: score(average))",
        "`average.load_state_dict(model.state_dict())`",
    ),
    "loaded tensor by tensor, and all of it again": (
        """for k in state:
            model.load_state_dict({k: state[k]}, strict=False)
        model.apply(reset)  # here
        train(model)""",
        "3 of 3 loaded layers",
    ),
    "a new model for the test": (
        "train(model, 300)\nfinal = Net()  # here\nscore(final)",
        "unchanged after 300 steps",
    ),
    "built again under its name": (
        "train(model, then=lambda: score(model))\nmodel = Net()  # here\nscore(model)",
        "an earlier `model`",
    ),
    "read and not loaded": (
        """train(model, then=lambda: score(model))
        torch.save(model.state_dict(), "a.pt")
        best = Net()  # here
        checkpoint = torch.load("a.pt")
        score(best)""",
        "pass the checkpoint to `best.load_state_dict",
    ),
}
HEALTHY = {
    "a failed try": """
        try:
            model.load_state_dict(wrapped)
        except RuntimeError:
            model.load_state_dict(state)
        train(model)""",
    "every prefix in turn": """
        for prefix in ("", "module.", "x."):
            model.load_state_dict({k.removeprefix(prefix): v for k, v in wrapped.items()}, strict=False)
        train(model)""",
    "a try, and then copies by hand": """
        model.load_state_dict(wrapped, strict=False)
        for name, value in model.state_dict().items():
            value.copy_(state[name])
        train(model)""",
    "copies into its own state": """
        torch.save(wrapped, "a.pt")
        own = model.state_dict()
        for name, value in torch.load("a.pt").items():
            own[name[7:]].copy_(value)
        model.load_state_dict(own)
        train(model)""",
    "a try of one part, and the file read again": """
        torch.save({"module.head.bias": state["head.bias"]}, "a.pt")
        model.load_state_dict(torch.load("a.pt"), strict=False)
        model.load_state_dict({k[7:]: v for k, v in torch.load("a.pt").items()}, strict=False)
        train(model)""",
    "a part whose keys all land": "model.load_state_dict({'head.bias': state['head.bias']}, False)\ntrain(model)",
    "nothing to load yet": "model.load_state_dict({}, strict=False)\ntrain(model)",
    "shards": "for k in state:\n    model.load_state_dict({k: state[k]}, strict=False)\ntrain(model)",
    "a head under another name": """
        model.load_state_dict({k.replace("head", "fc"): v for k, v in state.items()}, strict=False)
        train(model)""",
    "a checkpoint that also holds a momentum encoder": """
        both = {**{"key." + k: v for k, v in state.items()}, **{k: v for k, v in state.items() if "body" in k}}
        model.load_state_dict(both, strict=False)
        train(model)""",
    "one checkpoint for each part": """
        for part in (model.head, model.body):
            part.load_state_dict({k[5:]: v for k, v in state.items() if "body" in k}, strict=False)
        train(model)""",
    "a hook that renames": """
        def strip(module, given, *_):
            for key in list(given):
                given[key[7:]] = given.pop(key)
        model.register_load_state_dict_pre_hook(strip)
        model.load_state_dict(wrapped, strict=False)
        train(model)""",
    "assigned": """
        with torch.device("meta"):
            model = Net()
        model.load_state_dict(state, assign=True)
        train(model)""",
    "the last layers again": "model.load_state_dict(state)\nreset(model.body[2])\nreset(model.head)\ntrain(model)",
    "the first layer again": "model.load_state_dict(state)\nreset(model.body[0])\ntrain(model)",
    "shrink and perturb": """
        model.load_state_dict(state)
        for p in model.parameters():
            p.data.mul_(0.5).add_(torch.randn_like(p), alpha=0.01)
        train(model)""",
    "loaded again after the reset": """
        model.load_state_dict(state)
        model.apply(reset)
        model.load_state_dict(state)
        train(model)""",
    "measured, and then trained from scratch": """
        model.load_state_dict(state)
        score(model)
        train(model.apply(reset))""",
    "a copy from scratch": "model.load_state_dict(state)\ntrain(copy.deepcopy(model).apply(reset))\ntrain(model)",
    "a baseline before": "baseline = Net()\nscore(baseline)\ntrain(model)",
    "a baseline after": "train(model)\nscore(model)\nbaseline = Net()\nscore(baseline)",
    "a baseline after the best copy": "train(model)\nscore(copy.deepcopy(model))\nbaseline = Net()\nscore(baseline)",
    "a baseline throughout": "first = copy.deepcopy(model)\ntrain(model, then=lambda: (score(first), score(model)))",
    "a random teacher": "teacher = Net()\ntrain(model, goal=lambda: teacher.eval()(x).detach())",
    "a teacher through numpy": """
        teacher = Net()
        teacher.load_state_dict(state)
        labels = [y]
        train(model, goal=lambda: labels[0], then=lambda: labels.append(teacher.eval()(x).detach().numpy()))""",
    "a random source of data": """
        world = Net().requires_grad_(False)
        train(model, goal=lambda: torch.tensor(world.eval()(x).tolist()))""",
    "a slow average": """
        average = copy.deepcopy(model)
        def update():
            for mean, p in zip(average.parameters(), model.parameters()):
                mean.data.lerp_(p.data, 1e-4)
        train(model, 100, then=update)
        score(average)""",
    "an average that begins late": """
        average = copy.deepcopy(model)
        train(model, then=lambda: score(average))
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()), average.parameters())""",
    "the best copy": "train(model, 1)\nbest = copy.deepcopy(model)\ntrain(model)\nscore(best)",
    "saved whole": """
        train(model)
        torch.save(model, 'a.pt')
        model = torch.load('a.pt', weights_only=False)
        score(model)""",
    "loaded for the test": """
        train(model)
        final = Net().eval()
        final.load_state_dict(model.state_dict())
        score(final)""",
    "copied by hand for the test": """
        train(model, 300)
        final = Net()
        for new, old in zip(final.parameters(), model.parameters()):
            new.data.copy_(old)
        score(final)""",
    "folds": "for _ in range(3):\n    model = Net()\n    score(model)\n    train(model)",
    "one function for the trained run and the untrained one": """
        def experiment(steps):
            net = Net()
            steps and train(net, steps)
            score(net)
        experiment(12)
        experiment(0)""",
    "a fixed opponent": """
        opponent = copy.deepcopy(model).eval()
        def play():
            with torch.no_grad():
                return y + (opponent(x)[0].argmax().item() == 1)
        train(model, 30, goal=play)""",
    "a fixed opponent who moves first": """
        opponent, optimizer = Net().eval(), torch.optim.Adam(model.parameters(), 0.03)
        for _ in range(30):
            with torch.no_grad():
                board = x[int(opponent(x)[0].argmax()):]
            optimizer.zero_grad()
            F.mse_loss(model(board), y[-len(board):]).backward()
            optimizer.step()""",
    "a target network": """
        target = Net().eval()
        target.load_state_dict(model.state_dict())
        train(model, 30, lambda: y + 0.1 * target(x).detach(), lambda: target.load_state_dict(model.state_dict()))""",
    "an averaged model that is evaluated": """
        average = torch.optim.swa_utils.AveragedModel(model)
        train(model, 40, then=lambda: (average.update_parameters(model), score(average)))""",
    "a population": """
        members = [Net() for _ in range(3)]
        for _ in range(3):
            for member in members:
                train(member, 5)
            members.sort(key=score)
            members[-1] = Net()
            members[-1].load_state_dict(members[0].state_dict())
        score(members[-1])""",
    "a population that replaces its worst with a new one": """
        members = [Net() for _ in range(3)]
        for _ in range(3):
            for member in members:
                train(member, 5)
            members[-1] = Net()
            members.sort(key=score)""",
    "folds with one model and its best weights": """
        for _ in range(3):
            train(model.apply(reset), 3)
            model.load_state_dict(copy.deepcopy(model.state_dict()))
            torch.save(model.state_dict(), "a.pt")""",
    "resumed": """
        train(model)
        torch.save({"model": model.state_dict(), "step": 12}, "a.pt")
        model = Net()
        model.load_state_dict(torch.load("a.pt")["model"])
        score(model)
        train(model)""",
    "the best checkpoint in a new model": """
        train(model, then=lambda: (score(model), torch.save(model.state_dict(), "a.pt")))
        model = Net().eval()
        model.load_state_dict(torch.load("a.pt"))
        score(model)""",
    "barely trained, and copied where no trace sees it": """
        optimizer = torch.optim.SGD(model.parameters(), 1e-6)
        for _ in range(20):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
        final = Net()
        with torch.no_grad():
            for new, old in zip(final.parameters(), model.parameters()):
                new.copy_(old)
        score(final)""",
    "loaded part by part, and the head again": """
        for name, part in model.named_children():
            part.load_state_dict({k[5:]: v for k, v in state.items() if name in k})
        reset(model.head)
        train(model)""",
    "loaded tensor by tensor, and the head again": """
        for k in state:
            model.load_state_dict({k: state[k]}, strict=False)
        reset(model.head)
        train(model)""",
    "a head of another size": """
        model.head = nn.Linear(12, 1)
        try:
            model.load_state_dict(state)
        except RuntimeError as error:
            print(error)
        train(model, goal=lambda: y[:, :1])""",
    "tied weights": """
        tied = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2))
        tied[2].weight = tied[0].weight
        tied.load_state_dict({k: v.clone() for k, v in tied.state_dict().items() if k != "2.weight"}, strict=False)
        train(tied)""",
    "empty, initialised and then loaded": """
        with torch.device("meta"):
            model = Net()
        model.to_empty(device="cpu").apply(reset).load_state_dict(state)
        train(model)""",
    "lazy layers": """
        model.body[0] = nn.LazyLinear(16)
        model.load_state_dict({k: v for k, v in state.items() if "body.0" not in k}, strict=False)
        train(model)""",
    "a scripted copy": """
        train(model)
        final = torch.jit.script(Net())
        final.load_state_dict(model.state_dict())
        score(final)""",
    "a quantised copy": """
        train(model)
        score(torch.ao.quantization.quantize_dynamic(model, {nn.Linear}))""",
    "a shell for functional calls": """
        train(model)
        shell = Net().eval()
        torch.func.functional_call(shell, model.state_dict(), x)""",
    "a check of shapes at the end": "train(model)\nNet()(x)",
}
ADAPTED = """
class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(6, 2, bias=False), nn.Linear(2, 16, bias=False)
    def forward(self, x):
        return self.base(x) + self.up(self.down(x))
def adapt(net):
    net.requires_grad_(False)  # here
    net.body[0] = Adapted(net.body[0])
body = {k: v for k, v in state.items() if "body" in k}
"""
NEW_HEADS = {
    "left out of the load": "model.load_state_dict(body, strict=False)\nadapt(model)\ntrain(model)",
    "replaced": "model.load_state_dict(state)\nmodel.head = nn.Linear(12, 2)\nadapt(model)\ntrain(model)",
    "after training": "train(model, 300)\nmodel.head = nn.Linear(12, 2)\nadapt(model)\ntrain(model)",
}
OTHER_HEADS = {
    "loaded": "model.load_state_dict(state)\nadapt(model)\ntrain(model)",
    "thawed": "model.load_state_dict(body, strict=False)\nadapt(model)\nmodel.head.requires_grad_(True)\ntrain(model)",
    "thawed later": "model.load_state_dict(body, False)\nadapt(model)\ntrain(model)\ntrain(model.requires_grad_())",
    "fixed, on a new model": "model.head.requires_grad_(False)\ntrain(model)\ntrain(model)",
    "nothing is loaded": "adapt(model)\ntrain(model)",
    "copied by hand": """
        model.load_state_dict(body, strict=False)
        model.head.weight.data.copy_(state["head.weight"])
        adapt(model)
        train(model)""",
    "widened, with the loaded rows copied in": """
        model.load_state_dict(state)
        old, model.head = model.head, nn.Linear(12, 3, bias=False)
        model.head.weight.data[:2] = old.weight.data
        adapt(model)
        train(model, goal=lambda: x[:, :3])""",
    "made of class means": """
        model.load_state_dict(state)
        model.head = nn.Linear(12, 2, bias=False)
        with torch.no_grad():
            for label in range(2):
                model.head.weight[label].copy_(model.body(x[label::2]).mean(0))
        adapt(model)
        train(model)""",
    "made of class means, where no trace sees it": """
        model.load_state_dict(state)
        model.head = nn.Linear(12, 2, bias=False)
        means = [model.body(x[:2]).mean(0).detach() for _ in range(11_000)]
        model.head.weight.data.copy_(torch.stack(means[:2]))
        adapt(model)
        train(model)""",
    "made of the embeddings of labels": """
        model.load_state_dict(state)
        labels = nn.Linear(64, 2)
        labels.weight = nn.Parameter(F.normalize(torch.randn(64) + 0.3 * torch.randn(2, 64)))
        labels.bias = nn.Parameter(torch.zeros(2))
        model.head = nn.Sequential(nn.ZeroPad1d(26), labels)
        adapt(model)
        train(model)""",
    "a random projection below a trained head": """
        model.load_state_dict(body, strict=False)
        model.head = nn.Sequential(nn.Linear(12, 12).requires_grad_(False), nn.Tanh(), nn.Linear(12, 2))
        train(model)""",
}


def run(source, **options):
    if "\n        " in source and not source.startswith("\n"):
        source = "        " + source
    return run_source(SETUP + ADAPTED + textwrap.dedent(source), **options)


def said(finding):
    return " ".join([finding.message, finding.fix, *finding.notes, *(mark.label for mark in finding.related)])


@pytest.mark.parametrize("name", mostly_slow(FAULTY))
def test_it_is_found(name):
    source, words = FAULTY[name]
    outcome = run(source, opening_ops=0)
    check_faulty(outcome, ["weights-not-loaded"], ["# here"])
    assert words in said(outcome.alarms[0])


@pytest.mark.parametrize("name", mostly_slow(HEALTHY))
def test_a_look_alike_is_left_alone(name):
    check_healthy(run(HEALTHY[name], opening_ops=0))


@pytest.mark.parametrize("name", mostly_slow(NEW_HEADS))
def test_a_frozen_new_head_is_named(name):
    outcome = run(NEW_HEADS[name], opening_ops=0)
    check_faulty(outcome, ["frozen"], ["# here"], stuck=["head.weight"])
    (finding,) = outcome.alarms
    assert (finding.level, finding.parameters) == ("warning", ["model.head.weight", "model.head.bias"])
    assert "`model.head.requires_grad_(True)`" in finding.fix


@pytest.mark.parametrize("name", mostly_slow(OTHER_HEADS))
def test_other_frozen_layers_are_no_alarm(name):
    check_healthy(run(OTHER_HEADS[name], opening_ops=0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "before, inside, codes",
    [
        ("", "model.load_state_dict(wrapped, strict=False); train(model)", ["weights-not-loaded"]),
        ("", "model.load_state_dict(state); train(model.apply(reset))", ["weights-not-loaded"]),
        ("twin = Net()", "train(model); score(twin)", ["weights-not-loaded"]),
        ("twin = Net(); train(twin)", "train(model); score(twin)", []),
        ("model.load_state_dict(body, strict=False); adapt(model)", "train(model)", ["frozen"]),
        ("model.load_state_dict(state); adapt(model)", "train(model)", []),
        ("adapt(model)", "train(model)", []),
    ],
)
def test_a_model_that_was_built_before_watching_began(before, inside, codes):
    report = "print([finding.code for finding in run.report.findings if finding.level != 'note'])"
    outcome = run(f"import gradwhy\n{before}\nwith gradwhy.watch() as run:\n    {inside}\n{report}", watched=False)
    assert (outcome.error, outcome.stdout) == (None, f"{codes}\n")


def test_a_twin_that_is_evaluated_now_and_then_in_the_mode_that_it_has():
    source = """
        average = copy.deepcopy(model).eval()  # here
        steps = iter(range(12))
        train(model, then=torch.no_grad()(lambda: next(steps) % 3 or average(x)))"""
    check_faulty(run(source), ["weights-not-loaded"], ["# here"])


def test_a_bad_load_is_found_after_many_good_ones():
    source = """
        for _ in range(8):
            model.load_state_dict(state)
        model.load_state_dict(copy.deepcopy(wrapped), strict=False)  # here
        train(model)"""
    check_faulty(run(source), ["weights-not-loaded"], ["# here"])


def test_the_bits_are_those_of_an_unwatched_run():
    source = FAULTY["read and not loaded"][0] + "\n        print(score(best), score(model), torch.rand(1))"
    assert run(source).stdout == run(source, watched=False).stdout != ""
