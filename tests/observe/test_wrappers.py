"""Weights that something copies, packs or replaces. The answer is the one that the plain program would get."""

import re

import pytest
from answers import check_faulty, check_healthy, describe
from harness import run_source

NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 16), nn.Linear(16, 1)
        {extra}
    def forward(self, x):
        h = self.body(x).tanh()
        return self.head({hidden})
net = Net()
"""
NAMES = ["net.body.weight", "net.body.bias", "net.head.weight", "net.head.bias"]
FAULTS = [("h.detach()", "graph-cut"), ("h.sign()", "zero-gradient")]
PRINT = "print([p.tolist() for p in net.parameters()])\n"

# Each has a `prepare`, which builds `optimizer`, and an `update`, which comes after backward.
MASTERS = {
    "gradients taken in backward": """
net.bfloat16()
optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)
masters = optimizer.param_groups[0]["params"] = [p.detach().clone().float() for p in net.parameters()]
def take(p):
    p.main_grad += p.grad
    p.grad = None
for p in net.parameters():
    p.main_grad = torch.zeros(p.shape)
    p.register_post_accumulate_grad_hook(take)
def update():
    for p, master in zip(net.parameters(), masters):
        master.grad = p.main_grad.clone()
        p.main_grad.zero_()
    optimizer.step()
    for p, master in zip(net.parameters(), masters):
        p.data.copy_(master)  # back
""",
    "an optimizer for each copy on the host": """
hosts = {p: p.detach().clone() for p in net.parameters()}
optimizers = {p: torch.optim.AdamW([host], lr=1e-2) for p, host in hosts.items()}
@torch.no_grad()
def update():
    for p, optimizer in optimizers.items():
        if p.grad is not None:
            hosts[p].grad = p.grad.clone()
            optimizer.step()
            p.copy_(hosts[p])  # back
    net.zero_grad()
""",
    "weights that are views of one buffer": """
flat = nn.Parameter(torch.cat([p.detach().flatten() for p in net.parameters()]))
flat.grad, sizes = torch.zeros_like(flat), [p.numel() for p in net.parameters()]
for p, start in zip(net.parameters(), np.cumsum([0, *sizes])):
    p.data, p.grad = flat.data[start : start + p.numel()].view_as(p), flat.grad[start : start + p.numel()].view_as(p)
optimizer = torch.optim.Adam([flat], lr=1e-2)
def update():
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
""",
    "one flat copy": """
net.bfloat16()
flat = nn.Parameter(torch.cat([p.detach().float().flatten() for p in net.parameters()]))
optimizer = torch.optim.Adam([flat], lr=1e-2)
@torch.no_grad()
def update():
    flat.grad = torch.cat([(p * 0 if p.grad is None else p.grad).float().flatten() for p in net.parameters()])
    nn.utils.clip_grad_norm_([flat], 1.0)
    optimizer.step()
    for p, part in zip(net.parameters(), flat.split([p.numel() for p in net.parameters()])):
        p.copy_(part.view_as(p))  # back
    net.zero_grad()
""",
}
LOOP = """
for step in range(60):
    for _ in range({batches}):
        x = torch.randn(32, 8).to(net.head.weight.dtype)
        (net(x) - x[:, :1]).float().square().mean().backward()
    update()
"""


def with_masters(how, hidden="h", batches=1):
    return NET.format(extra="", hidden=hidden) + MASTERS[how] + LOOP.format(batches=batches) + PRINT


@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.parametrize("how", MASTERS)
def test_master_copies_are_reported_as_the_models_own_weights(how, batches, opening):
    source = with_masters(how, batches=batches)
    outcome = run_source(source, **opening)
    check_healthy(outcome)
    assert (outcome.statuses, outcome.report.steps) == (dict.fromkeys(NAMES, "learning"), 60)
    assert outcome.stdout == run_source(source, watched=False).stdout


@pytest.mark.parametrize("hidden, code", FAULTS)
@pytest.mark.parametrize("how", MASTERS)
def test_master_copies_hide_no_fault(how, hidden, code, opening):
    outcome = run_source(with_masters(how, hidden), **opening)
    check_faulty(outcome, [code], [hidden])
    assert (outcome.alarms[0].parameters, list(outcome.statuses)) == (NAMES[:2], NAMES)


@pytest.mark.parametrize("until", [0, 20])
@pytest.mark.parametrize("how", [how for how in MASTERS if "# back" in MASTERS[how]])
def test_master_copies_that_are_not_written_back_are_not_learning(how, until):
    outcome = run_source(re.sub(r"(p\..*)  # back", rf"step < {until} and \1", with_masters(how)))
    check_faulty(outcome, ["update-lost"], ["optimizer.step()"], stuck=NAMES)


def test_a_master_that_moves_by_less_than_half_precision_shows_is_learning():
    source = with_masters("one flat copy").replace("lr=1e-2", "lr=1e-6") + "print(net.head.bias.item())"
    outcome = run_source(source)
    check_healthy(outcome)
    assert outcome.statuses == dict.fromkeys(NAMES, "learning")


@pytest.mark.parametrize("rates", [(1e-2, 1e-5), (1e-3, 1e-5)])
def test_weights_that_begin_alike_get_the_right_masters(rates):
    outcome = run_source(f"""
        reference = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8)).bfloat16()
        net = copy.deepcopy(reference)
        weights = [*net[2:].parameters(), *net[:2].parameters()]
        masters = [p.detach().float() for p in weights]
        optimizer = torch.optim.AdamW([dict(params=masters[:4]), dict(params=masters[4:], lr={rates[1]})], {rates[0]})
        for step in range(60):
            x = torch.randn(32, 8).bfloat16()
            with torch.no_grad():
                target = reference(x) * 3
            (net(x) - target).float().square().mean().backward()
            for p, master in zip(weights, masters):
                master.grad, p.grad = p.grad.float(), None
            optimizer.step()
            for p, master in zip(weights, masters):
                p.data.copy_(master)
    """)
    check_healthy(outcome)
    assert {name[:3] for name, status in outcome.statuses.items() if status == "learning"} == {"net"}


IN_BACKWARD = """
optimizers = {{p: torch.optim.SGD([p], lr=0.05) for p in net.parameters()}} if {optimizers} else None
def apply(p):
    optimizers[p].step() if optimizers else p.data.add_(p.grad, alpha=-0.05)
    p.grad = None
for p in net.parameters():
    p.register_post_accumulate_grad_hook(apply)
update = lambda: None
""" + LOOP.format(batches=1)


@pytest.mark.parametrize("optimizers", [True, False])
@pytest.mark.parametrize("hidden", ["h", "h.detach()", "h.detach() if step > 20 else h"])
def test_updates_inside_backward(hidden, optimizers):
    outcome = run_source(NET.format(extra="", hidden=hidden) + IN_BACKWARD.format(optimizers=optimizers))
    check_healthy(outcome) if hidden == "h" else check_faulty(outcome, ["graph-cut"], ["h.detach()"], NAMES[:2])


def test_what_lies_behind_an_unknown_buffer_is_not_observed_and_no_fault():
    scrambled = """
buffer = torch.cat([p.detach().flatten() for p in net.parameters()]).flip(0)
optimizer = torch.optim.Adam([buffer], lr=1e-2)
@torch.no_grad()
def update():
    buffer.grad = torch.cat([p.grad.flatten() for p in net.parameters()]).flip(0)
    optimizer.step()
    for p, part in zip(net.body.parameters(), buffer.flip(0).split([p.numel() for p in net.parameters()])):
        p.copy_(part.view_as(p))
    net.zero_grad()
"""
    outcome = run_source(NET.format(extra="", hidden="h") + scrambled + LOOP.format(batches=1))
    check_healthy(outcome)
    assert list(outcome.statuses.items()) == list(zip(NAMES, ["learning"] * 2 + ["not-observed"] * 2, strict=True))


def test_a_plain_tensor_that_is_handed_its_gradient_is_trained():
    outcome = run_source("""
        theta = torch.zeros(5)
        optimizer = torch.optim.Adam([theta], lr=0.1)
        for _ in range(30):
            theta.grad = theta - 3
            optimizer.step()
    """)
    check_healthy(outcome)
    assert outcome.statuses == {"theta": "learning"}


# nn.DataParallel needs two GPUs. Its own `replicate` and `Broadcast` run here, with the copying done on the CPU.
DATA_PARALLEL = """
import threading, sys
from torch.nn.parallel import _functions, comm, replicate
comm.broadcast_coalesced = lambda tensors, devices, *_: [[t.detach().clone() for t in tensors] for _ in devices]
comm.reduce_add_coalesced = lambda groups, *_: tuple(sum(parts) for parts in zip(*groups))
_functions._get_device_index = sys.modules[replicate.__module__]._get_device_index = lambda device, *_: device
_functions.all = lambda _: True  # it refuses tensors on the CPU

def parallel(x):
    results, enabled = {}, torch.is_grad_enabled()
    def work(index, replica, part):
        torch.set_grad_enabled(enabled)
        results[index] = replica(part)
    jobs = enumerate(zip(replicate(net, list(range(DEVICES))), x.chunk(DEVICES)))
    threads = [threading.Thread(target=work, args=(index, *job)) for index, job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return torch.cat([results[index] for index in range(DEVICES)])

optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)
for step in range(40):
    x = torch.randn(32, 8)
    optimizer.zero_grad()
    ((parallel(x) if DEVICES else net(x)) - x[:, :1]).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    "extra, hidden, codes",
    [
        ("self.body.bias.requires_grad_(False)", "h", []),
        ("self.spare = nn.Linear(16, 1)", "h", ["unused-parameter"]),
        *(("", hidden, [code]) for hidden, code in FAULTS),
    ],
)
def test_data_parallel_does_not_change_the_diagnosis(extra, hidden, codes):
    def diagnosis(devices):
        outcome = run_source(
            f"DEVICES = {devices}" + NET.format(extra=extra, hidden=hidden) + DATA_PARALLEL, opening_ops=0
        )
        assert (outcome.error, outcome.report.complete) == (None, True), outcome.report.notes
        assert [finding.code for finding in outcome.alarms] == codes, describe(outcome.alarms)
        return [(f.level, f.message, f.site.line, f.parameters) for f in outcome.alarms], list(outcome.statuses)

    assert diagnosis(2) == diagnosis(1) == diagnosis(0)


TRAIN = """
optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], lr=0.05)
for step in range(40):
    x = torch.randn(32, 8)
    optimizer.zero_grad()
    (net(x) - x[:, :1]).square().mean().backward()
    optimizer.step()
"""


def test_packed_codes_in_a_frozen_weight_are_not_numbers():
    codes = "self.codes = nn.Parameter(torch.randint(256, (4096,), dtype=torch.uint8).view(torch.bfloat16), False)"
    source = NET.format(extra=codes, hidden="h * self.codes.view(torch.uint8)[:16] / 256") + TRAIN
    outcome = run_source(source + "assert net.codes.isnan().any()")
    check_healthy(outcome)
    assert outcome.statuses["net.codes"] == "frozen"


def test_a_frozen_weight_whose_nan_is_read_as_a_number_is_named():
    spoilt = "self.scale = nn.Parameter(torch.full((16,), torch.nan), False)"
    outcome = run_source(NET.format(extra=spoilt, hidden="h * self.scale") + TRAIN)
    check_faulty(outcome, ["non-finite"], ["h * self.scale"])
    assert outcome.statuses["net.scale"] == "non-finite"


SUBCLASS = """
from torch.utils._pytree import tree_map_only
class Wrapped(torch.Tensor):
    def __new__(cls, inner):
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        made.inner = inner
        return made
    __torch_function__ = torch._C._disabled_torch_function_impl
    {describes}
    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        result = op(*tree_map_only(Wrapped, lambda t: t.inner, args), **kwargs or {{}})
        return Wrapped(result) if op is torch.ops.aten.detach.default else result
net.body.weight = nn.Parameter(Wrapped(net.body.weight.detach()))
"""


@pytest.mark.parametrize(
    "describes, status", [("def __tensor_flatten__(self): return ['inner'], None", "learning"), ("", "not-observed")]
)
def test_a_weight_of_another_class_is_read_if_it_says_how(describes, status):
    outcome = run_source(NET.format(extra="", hidden="h") + SUBCLASS.format(describes=describes) + TRAIN)
    check_healthy(outcome)
    assert outcome.statuses["net.body.weight"] == status


@pytest.mark.parametrize("before_step", [True, False])
@pytest.mark.parametrize("holder", ["nn.ParameterDict", "dict"])
def test_weights_that_are_replaced_inside_the_optimizer_stay_the_same_weights(holder, before_step):
    source = f"""
        splats = {holder}({{name: nn.Parameter(torch.rand(8, 3)) for name in ("centre", "colour")}})
        optimizer = torch.optim.Adam([{{"params": [p], "name": name}} for name, p in splats.items()], lr=0.01)
        def split():
            for group in optimizer.param_groups:
                old = group["params"][0]
                optimizer.state.pop(old)
                group["params"][0] = splats[group["name"]] = nn.Parameter(torch.cat([old, old[:2]]).detach())
        for step in range(1, 200):
            (splats["centre"] * splats["colour"] - 2).square().mean().backward()
            step % 15 == 0 and {before_step} and split()
            optimizer.step()
            step % 15 == 0 and not {before_step} and split()
            optimizer.zero_grad()
    """
    outcome = run_source(source, opening_ops=0, history=True, keep=("*",))
    check_healthy(outcome)
    assert [(p.status, p.shape) for p in outcome.report.parameters] == [("learning", (34, 3))] * 2


SPLATS = """
class Splats:
    def __init__(self):
        self.centre, self.colour = nn.Parameter(torch.rand(20, 3)), nn.Parameter(torch.rand(20, 3))
splats = Splats()
optimizer = torch.optim.Adam([splats.centre, splats.colour], lr=0.01)
for step in range(1, 201):
    (splats.centre + {colour} - 9).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 0:
        splats.centre, splats.colour = (nn.Parameter(p[1:].detach()) for p in (splats.centre, splats.colour))
        {regroup}
"""
REGROUP = "optimizer.param_groups[0]['params'] = [splats.centre, splats.colour]"


def test_a_weight_that_is_replaced_before_it_has_moved_is_still_the_same():
    late = run_source(SPLATS.format(colour="splats.colour * (step > 90)", regroup=REGROUP))
    check_healthy(late)
    assert list(late.statuses.values()) == ["learning"] * 2
    cut = run_source(SPLATS.format(colour="splats.colour.data", regroup=REGROUP))
    check_faulty(cut, ["graph-cut"], ["splats.colour.data"], ["colour"])


def test_bare_weights_that_are_pruned_behind_the_optimizers_back_are_stale():
    check_faulty(run_source(SPLATS.format(colour="splats.colour", regroup="")), ["stale-parameter"], ["p[1:]"])


@pytest.mark.parametrize("run", ["net = torch.jit.script(net)", "net.forward = torch.vmap(net.forward)"])
def test_a_cut_where_ops_cannot_be_seen_is_not_called_an_unused_layer(run):
    (finding,) = run_source(NET.format(extra="", hidden="h.detach()") + run + TRAIN).alarms
    assert "the cause was not seen" in finding.message
    assert "--eager" not in finding.fix


def test_a_new_weight_that_only_the_optimizer_gets_is_a_fault():
    swap = "    if step == 10: optimizer.param_groups[0]['params'][0] = nn.Parameter(torch.randn(16, 8))"
    outcome = run_source(NET.format(extra="", hidden="h") + TRAIN + swap)
    assert [(finding.level, finding.parameters) for finding in outcome.alarms] == [("error", ["net.body.weight"])]
