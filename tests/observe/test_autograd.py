"""Graphs as real programs make them: very deep, in several threads, on a device's kernels, or by `torch.func`."""

import pytest
from answers import check_faulty, check_healthy
from harness import folder_with, run_file, run_source

from gradwhy.observe.torch import graph, ops

DEEP = """
import threading
threading.stack_size(512 << 10)  # a small stack overflows on a graph that is quick to build
weight = nn.Parameter(torch.ones(2))
optimizer = torch.optim.SGD([weight], lr=1e-6)
def unroll():
    states = [torch.ones(2)]
    for _ in range(6000):
        states.append(states[-1] * weight)
    return states[-1].sum(), states[3000]
def work():
    torch.set_grad_enabled(True)
    loss, middle = unroll()
    {use}
    del loss  # half of the graph goes now, and half later
    del middle
    print("freed")
thread = threading.Thread(target=work)
thread.start()
thread.join()
"""


@pytest.mark.parametrize("explain", [False, True])
@pytest.mark.parametrize("use", ["pass", "loss.backward(); optimizer.step()", "(loss / 0).backward(retain_graph=True)"])
def test_a_deep_graph_is_freed_without_overflowing_the_stack(use, explain):
    outcome = run_source(DEEP.format(use=use), explain=explain)
    assert (outcome.stdout, outcome.report.complete) == ("freed\n", True)


def test_a_traced_graph_lives_no_longer_than_the_users_tensors():
    outcome = run_source("""
        import gc, weakref
        gc.disable()
        class Saved:
            def __init__(self, tensor):
                self.tensor = tensor.detach()
                alive.add(self)
        alive, net = weakref.WeakSet(), nn.Linear(2, 2)
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            loss = net(torch.ones(2)).exp().sin().sum()
        loss.backward(retain_graph=True)
        print(len(alive) > 0, end=" ")
        del loss
        print(len(alive))
    """)
    assert outcome.stdout == "True 0\n"


def test_a_model_that_calls_autograd_can_be_scripted():
    outcome = run_source("""
        @torch.jit.script
        def forces(x):
            slope = torch.autograd.grad([x.square().sum()], [x])[0]
            torch.autograd.backward([x.sum()])
            assert slope is not None
            return slope
        print(forces(torch.ones(2, requires_grad=True)).tolist())
    """)
    assert (outcome.error, outcome.stdout) == (None, "[2.0, 2.0]\n")


def test_a_fault_in_a_thread_that_is_not_traced_is_not_put_on_an_innocent_op():
    outcome = run_source("""
        from concurrent.futures import ThreadPoolExecutor
        body, head = nn.Linear(8, 16), nn.Linear(16, 1)
        optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.05)
        for step in range(30):
            x = torch.randn(32, 8)
            with ThreadPoolExecutor(1) as pool:
                output = pool.submit(lambda: head(body(x).sign())).result()
            error = output - x[:, :1]
            optimizer.zero_grad()
            (error * error).mean().backward()
            optimizer.step()
    """)
    check_faulty(outcome, ["zero-gradient"], [".backward()"])
    assert "`Sign` passes no gradient" in outcome.alarms[0].message


def test_nodes_that_backward_makes_in_a_devices_thread_are_not_taken_for_others():
    outcome = run_source("""
        from concurrent.futures import ThreadPoolExecutor
        class InDeviceThread:
            engine, thread = torch.autograd.Variable._execution_engine, ThreadPoolExecutor(1)
            def run_backward(self, *args, **kwargs):
                return self.thread.submit(self.engine.run_backward, *args, **kwargs).result()
        torch.autograd.Variable._execution_engine = InDeviceThread()
        net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
        optimizer = torch.optim.Adam(net.parameters())
        for step in range(10):
            x = torch.rand(32, 4, requires_grad=True)
            h = net(x)
            (slope,) = torch.autograd.grad(((h - h.detach()).abs().pow(1.5) + h).sum(), x, create_graph=True)
            optimizer.zero_grad()
            (slope.norm(dim=1) - 1).square().mean().backward()
            optimizer.step()
    """)
    assert [finding.code for finding in outcome.alarms] == ["non-finite"]
    assert "pow" in outcome.alarms[0].message.lower()


def test_another_threads_no_grad_is_not_blamed():
    outcome = run_source("""
        from concurrent.futures import ThreadPoolExecutor
        body, head, pool = nn.Linear(4, 4), nn.Linear(4, 1), ThreadPoolExecutor(1)
        optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.05)
        act = torch.no_grad()(lambda: head(torch.ones(4)))
        for step in range(10):
            with torch.no_grad():  # the fault
                pool.submit(act).result()
                features = body(torch.randn(8, 4))
            optimizer.zero_grad()
            head(features).square().mean().backward()
            optimizer.step()
    """)
    check_faulty(outcome, ["grad-disabled"], ["# the fault"])


# MPS has a kernel for `linear`, and cuDNN one for batch norm, so their nodes have other names than on the CPU.
OWN_KERNEL = """
kernels = torch.library.Library("aten", "IMPL")
kernels.impl("linear", lambda x, weight, bias=None: torch.addmm(bias, x, weight.T), "CPU")
kernels.impl("linear_backward", lambda x, g, weight, wanted: (g @ weight, g.T @ x, g.sum(0)), "CPU")
assert nn.Linear(1, 1)(torch.ones(1, 1)).grad_fn.name() == "LinearBackward0"
"""
PREFERENCES = """
net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)
for step in range(30):
    chosen, rejected = net(torch.randn(2, 8) + torch.tensor([[1.0], [0.0]]))
    optimizer.zero_grad()
    F.softplus(rejected - chosen).mean().backward()
    optimizer.step()
"""


@pytest.mark.parametrize("kernel", ["", OWN_KERNEL], ids=["cpu", "device"])
def test_a_bias_that_cancels_is_known_whatever_its_node_is_called(kernel):
    outcome = run_source(kernel + PREFERENCES)
    check_healthy(outcome)
    assert outcome.statuses["net.2.bias"] == "redundant"


def test_a_graph_above_the_limit_is_still_judged_by_its_gradients():
    outcome = run_source(
        PREFERENCES.replace("nn.Tanh()", "nn.Threshold(9, 1)"), sabotage=lambda _: setattr(graph, "MAX_NODES", 3)
    )
    assert [finding.code for finding in outcome.alarms] == ["zero-gradient"]


CRITIC = """
critic = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Linear(16, 16), nn.Linear(16, 1))
generator = nn.Linear(2, 2)
optimizers = [torch.optim.RMSprop(net.parameters(), lr=1e-3) for net in (critic, generator)]
for step in range(40):
    for _ in range(3):
        real, fake = torch.randn(32, 2) + 3, generator(torch.randn(32, 2)).detach()
        critic.zero_grad()
        {backward}
        optimizers[0].step()
        for p in critic.parameters():
            p.data.clamp_(-0.5, 0.5)
    generator.zero_grad()
    (-critic(generator(torch.randn(32, 2))).mean()).backward()
    optimizers[1].step()
"""


@pytest.mark.parametrize(
    "backward",
    [
        "(critic(fake).mean() - critic(real).mean()).backward()",
        "critic(fake).mean().backward(); (-critic(real).mean()).backward()",
        "(critic(torch.cat([fake, real])) * torch.tensor([1, -1]).repeat_interleave(32)[:, None]).mean().backward()",
    ],
)
def test_a_critics_last_biases_cancel_between_real_and_fake(backward):
    outcome = run_source(CRITIC.format(backward=backward))
    check_healthy(outcome)
    idle = {name: status for name, status in outcome.statuses.items() if status != "learning"}
    assert (idle["critic.3.bias"], set(idle.values()), outcome.report.notes) == ("redundant", {"redundant"}, [])


FUNCTIONAL = """
from torch import func
weights = {{"first": torch.randn(4, 8) / 2, "last": torch.randn(8, 1) / 3}}
x = torch.randn(32, 4)
def loss(weights):
    return ((x @ weights["first"]).{activation}() @ weights["last"] - x[:, :1]).square().mean()
def forward_gradient(weights):
    direction = {{name: torch.randn_like(w) for name, w in weights.items()}}
    slope = func.jvp(loss, (weights,), (direction,))[1]
    return {{name: slope * d for name, d in direction.items()}}
for step in range(20):
    gradients = {derivative}
    weights = {{name: w - {rate} * gradients[name] for name, w in weights.items()}}
print(loss(weights).item())
"""
DERIVATIVES = [
    "func.grad(loss)(weights)",
    "func.jacrev(loss)(weights)",
    "func.jacfwd(lambda w: (loss(w), x), has_aux=True)(weights)[0]",
    "func.vjp(loss, weights)[1](torch.ones(()))[0]",
    "forward_gradient(weights)",
]


@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_training_through_torch_func_is_seen(derivative):
    source = FUNCTIONAL.format(activation="tanh", derivative=derivative, rate=0.01)
    outcome = run_source(source)
    check_healthy(outcome)
    assert (list(outcome.statuses.values()), outcome.report.steps) == (["learning"] * 2, 19)
    assert outcome.stdout == run_source(source, watched=False).stdout


def test_a_jacobian_that_is_zero_is_a_fault():
    outcome = run_source(FUNCTIONAL.format(activation="sign", derivative=DERIVATIVES[1], rate=0.01))
    assert [(finding.code, len(finding.parameters)) for finding in outcome.alarms] == [("zero-gradient", 1)]


def test_jacobians_that_only_analyse_a_model_are_no_training():
    outcome = run_source(FUNCTIONAL.format(activation="tanh", derivative=DERIVATIVES[1], rate=0))
    assert (outcome.report.verdict, outcome.report.findings) == ("no-training-seen", [])


def test_torch_func_still_compiles_whole():
    source = """
        def both(w):
            return torch.func.jacrev(torch.sin)(w) + torch.func.jvp(torch.cos, (w,), (w,))[1] + outside(w)
        outside = torch.func.jacfwd(torch.exp)
        print(torch.compile(both, backend="eager", fullgraph=True)(torch.ones(2)).tolist())
    """
    outcome = run_source(source)
    assert (outcome.error, outcome.stdout) == (None, run_source(source, watched=False).stdout)


@pytest.mark.parametrize("middle", ["h", "h.sign()", "h * 1e-9", "(h - 9).relu()", "(h - 9).sqrt()", "h.detach()"])
def test_nodes_that_only_reshape_show_the_same_without_a_hook(middle):
    source = f"""
        first, last = nn.Linear(4, 6), nn.Linear(6, 1)
        optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()], lr=0.05)
        for _ in range(40):
            h = first(torch.randn(2, 3, 4)).transpose(0, 1).permute(2, 0, 1)
            h = ({middle}).permute(1, 2, 0).reshape(6, 6)
            optimizer.zero_grad()
            (last(h + h.t()) - 1).square().mean().backward()
            optimizer.step()
    """
    with folder_with(source) as folder:
        hooked = run_file(folder / "train.py", sabotage=lambda _: setattr(ops, "RESHAPING_NODES", ())).evidence
        passed_on = run_file(folder / "train.py").evidence
    assert (passed_on.traces, passed_on.origin) == (hooked.traces, hooked.origin)
    assert repr(passed_on.parameters) == repr(hooked.parameters)
