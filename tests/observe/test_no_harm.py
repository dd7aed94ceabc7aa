"""Watched and unwatched runs end with the same weights, optimizer state and random state, trap by trap."""

import textwrap

import pytest
from answers import check_healthy
from harness import run_source

SETUP = """
import hashlib, io, pickle, random, warnings
random.seed(0)
np.random.seed(0)
digest = hashlib.sha256()

def keep(*values):
    for value in values:
        if isinstance(value, torch.Tensor):
            value = value.detach().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        digest.update(value if isinstance(value, bytes) else repr(value).encode())

def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 8))

def error(model):
    x = torch.randn(12, 8)
    return F.mse_loss(model(x), x)

def train(model, loss=error, optimizer=None, steps=40):
    optimizer = optimizer or torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    finish(model, optimizer)

def finish(model, optimizer):
    keep(*model.state_dict().values(), *(value for state in optimizer.state.values() for value in state.values()))
"""
REPORT = """
keep(torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tobytes())
print(digest.hexdigest())
"""

TRAPS = {
    "attention fast path": """
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 2).eval().requires_grad_(False)
        attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()
        padding = torch.arange(6) >= torch.tensor([[6], [3], [2]])
        def loss(head):
            x = torch.randn(3, 6, 8)
            with torch.no_grad():
                keep(attention.forward(x, x, x)[0], layer.eval()(x))
            return head(encoder(x, src_key_padding_mask=padding)).square().mean()
        train(nn.Linear(8, 1), loss)
    """,
    "torchscript": """
        layer = torch.jit.script(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
        @torch.jit.script
        def scaled(x):
            with torch.no_grad():
                scale = x.abs().max()
            return x / scale
        train(layer, lambda model: (scaled(model(torch.randn(3, 6, 8))) - 1).square().mean(), steps=5)
        keep(str(torch.jit.trace(nn.Linear(8, 2), torch.ones(8)).graph).count("aten::"))
    """,
    "compile makes the same graphs": """
        graphs = []
        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = mlp()
            def forward(self, x):
                with torch.no_grad():
                    self.last = self.body[0].weight.detach().norm() + self.body[0].weight.data.sum()
                return nn.Tanh()(self.body(x))
        train(torch.compile(Net(), backend=backend, fullgraph=True))
        print(graphs)
    """,
    "compiled step with graph breaks": """
        graphs = []
        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        @torch.compile(backend=backend)
        def step(x):
            optimizer.zero_grad()
            F.mse_loss(model(x), x).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        for _ in range(12):
            step(torch.randn(12, 8))
        finish(model, optimizer)
        print(graphs)
    """,
    "export and fx": """
        model = mlp()
        keep(len(torch.export.export(model.eval(), (torch.randn(4, 8),)).graph.nodes))
        train(torch.fx.symbolic_trace(model.train()))
    """,
    "device modes": """
        with torch.device("meta"):
            model = mlp()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            keep(torch.ones(1).device)
        torch.set_default_device("cpu")
        model = mlp()
        with torch.device("cpu"):
            train(model)
        torch.set_default_device(None)
        keep(torch.ones(1).device, torch.get_default_device())
    """,
    "the user's own modes": """
        from torch.utils.flop_counter import FlopCounterMode
        from torch.utils._python_dispatch import TorchDispatchMode
        class Names(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                if func is F.linear:
                    keep("linear")
                return func(*args, **(kwargs or {}))
        class Count(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                keep(str(func))
                return func(*args, **(kwargs or {}))
        model = mlp()
        with Names():
            train(model)
        with Count():
            train(model, steps=3)
    """,
    "checkpointing": """
        from torch.utils.checkpoint import checkpoint
        def loss(model):
            x = torch.randn(12, 8)
            h = checkpoint(model[0], x, use_reentrant=False)
            return F.mse_loss(checkpoint(model[1], h, use_reentrant=True), x)
        train(nn.Sequential(mlp(), mlp()), loss)
    """,
    "vmap, lazy, sparse and complex tensors": """
        model = nn.ModuleList([nn.LazyLinear(8), nn.Embedding(50, 8, sparse=True), nn.Linear(8, 2, dtype=torch.cfloat)])
        model[0](torch.ones(8))
        def loss(model):
            h = torch.vmap(model[0])(model[1](torch.randint(50, (12,))))
            keep(torch.func.jacrev(torch.sin)(torch.ones(2)), torch.eye(3).to_sparse_csr() @ torch.ones(3))
            return model[2](h.cfloat()).abs().mean()
        train(model, loss, torch.optim.SGD(model.parameters(), lr=0.1))
    """,
    "pickles and copies hold nothing of ours": """
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        train(model, optimizer=optimizer, steps=2)
        data = pickle.dumps((model, optimizer))
        keep(b"gradwhy" in data, sorted(vars(model)), [vars(p) for p in model.parameters()], sorted(vars(optimizer)))
        train(copy.deepcopy(pickle.loads(data)[0]))
        keep(pickle.dumps([nn.utils.clip_grad_norm_, torch.save, torch.autograd.grad, torch.Tensor.backward]))
    """,
    "swapping parameters": """
        torch.__future__.set_swap_module_params_on_conversion(True)
        model = mlp()
        train(model, steps=2)
        model.double().float().load_state_dict(mlp().state_dict())
        train(model)
    """,
    "nothing is kept alive": """
        import gc, weakref
        gc.disable()
        def scope():
            model, extra = mlp(), torch.ones(3)
            spare = weakref.ref(extra)
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(3):
                hidden = model(torch.randn(12, 8))
                activation = weakref.ref(hidden)
                optimizer.zero_grad()
                hidden.square().mean().backward()
                optimizer.step()
                del hidden
                print(activation() is None)
            del extra
            print(spare() is None)
            return weakref.ref(model), weakref.ref(model[0].weight)
        print([reference() is None for reference in scope()])
    """,
    "a subclass that calls super().step()": """
        class Loud(torch.optim.Adam):
            def step(self, closure=None):
                return super().step(closure)
        torch.optim.Adam(mlp().parameters())
        model = mlp()
        train(model, optimizer=Loud(model.parameters()))
    """,
    "closures": """
        model = nn.Linear(8, 8)
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
        x = torch.randn(12, 8)
        def closure():
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), x)
            loss.backward()
            return loss
        for _ in range(10):
            optimizer.step(closure)
        finish(model, optimizer)
    """,
    "scaler with a fused optimizer": """
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
        for _ in range(30):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.float16):
                loss = error(model)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        finish(model, optimizer)
        keep(scaler.get_scale())
    """,
    "updates through .data": """
        model = mlp()
        for _ in range(40):
            model.zero_grad()
            error(model).backward()
            for index, p in enumerate(model.parameters()):
                if index % 2:
                    p.data.sub_(0.1 * p.grad)
                else:
                    p.data = p.data - 0.1 * p.grad
        keep(*model.parameters(), [p._version for p in model.parameters()])
    """,
    "a large sparse update, channels last": """
        model = nn.Sequential(nn.Embedding(50_000, 16), nn.Unflatten(0, (2, 40, 2)), nn.Conv2d(40, 40, 2))
        model.to(memory_format=torch.channels_last)
        loss = lambda model: model(torch.randint(50_000, (160,))).square().mean()
        train(model, loss, torch.optim.SGD(model.parameters(), lr=0.1), steps=8)
    """,
    "threads and forked workers": """
        import threading
        data = torch.randn(48, 8)
        loader = torch.utils.data.DataLoader(data, 12, shuffle=True, num_workers=1, multiprocessing_context="fork")
        model = mlp()
        train(model, lambda model: sum(F.mse_loss(model(x), x) for x in loader), steps=2)
        thread = threading.Thread(target=train, args=(model,))
        thread.start()
        thread.join()
    """,
    "subclasses and reflected operators": """
        class Tagged(torch.Tensor):
            pass
        class Other:
            __rmul__ = __rpow__ = __rsub__ = __rmatmul__ = __rfloordiv__ = lambda self, tensor: "reflected"
        x = torch.ones(2)
        keep(x * Other(), x ** Other(), x - Other(), x @ Other(), x // Other(), x == None, 2 ** x, np.float32(2) * x)
        model = mlp()
        train(model, lambda model: error(model).as_subclass(Tagged))
        keep(type(x.as_subclass(Tagged) + 1), repr(model[0].bias), type(torch.autograd.Variable(x)))
    """,
    "warnings keep their lines": """
        model = mlp()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            F.mse_loss(torch.ones(3, 1), torch.ones(3))
            torch.tensor(torch.ones(2))
            (model[0].weight * 2).grad
            nn.utils.clip_grad_norm_((p for p in []), 1.0)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            class Own(torch.optim.lr_scheduler.LRScheduler):
                get_lr = lambda self: (self.last_epoch == 5 and warnings.warn("own", stacklevel=4)) or [0.1]
            stock = torch.optim.lr_scheduler
            by_function = stock.LambdaLR(optimizer, lambda n: (n == 5 and warnings.warn("late", stacklevel=6)) or 1)
            for scheduler in (stock.StepLR(optimizer, 5), Own(optimizer), by_function):
                start = scheduler.state_dict()
                for _ in range(6): scheduler.step()
                scheduler.load_state_dict(start)
                scheduler.step()
            train(model, optimizer=optimizer)
        print([(warning.filename.rpartition("/")[2], warning.lineno, str(warning.message)) for warning in caught])
    """,
    "views of a tensor that has been written since": """
        first, last = nn.Linear(8, 8), nn.Linear(8, 1)
        model = nn.Sequential(first, last)
        model.kept = first.weight.t()
        def loss(_):
            x = torch.randn(32, 8)
            keep(model.kept.detach().norm())
            h = first(x) + 0.1 * x @ model.kept + 0.1 * first(x.sin())
            part = h[:, :4]
            h.mul_(0.9)
            keep(part.detach().mean())
            out = last(h.tanh() + h) + 0.1 * part.sum(1, keepdim=True) + 0.01 * h.mean()
            return F.mse_loss(out, x[:, :1])
        train(model, loss)
    """,
    "a step that raises": """
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        try:
            optimizer.step(lambda: 1 / 0)
        except ZeroDivisionError:
            train(model, optimizer=optimizer)
    """,
}


def script(trap):
    return SETUP + textwrap.dedent(TRAPS[trap]) + REPORT


@pytest.mark.parametrize("trap", [pytest.param(trap, marks=[pytest.mark.slow] * ("compile" in trap)) for trap in TRAPS])
def test_same_bits(trap):
    bare = run_source(script(trap), watched=False)
    assert bare.error is None
    for opening_ops in (0, 4000):
        watched = run_source(script(trap), opening_ops=opening_ops)
        assert (watched.error, watched.stdout) == (None, bare.stdout)
        check_healthy(watched)


def test_the_comparison_can_fail():
    """A mode that does nothing at all changes attention's results, unless it is hidden."""

    def expose_the_mode(_):
        import torch

        torch.overrides.has_torch_function = torch._C._has_torch_function

    source = script("attention fast path")
    assert run_source(source, sabotage=expose_the_mode).stdout != run_source(source, watched=False).stdout


@pytest.mark.parametrize("switch", ["enable", "disable"])
def test_the_garbage_collector_stays_as_the_script_set_it(switch):
    source = f"""{SETUP}
import gc
gc.{switch}()
model, seen = mlp(), set()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
optimizer.register_step_pre_hook(lambda *_: seen.add(gc.isenabled()))
next(model.parameters()).register_hook(lambda _: seen.add(gc.isenabled()))
train(model, optimizer=optimizer, steps=5)
print(seen | {{gc.isenabled()}})
"""
    assert run_source(source).stdout == f"{{{switch == 'enable'}}}\n"
