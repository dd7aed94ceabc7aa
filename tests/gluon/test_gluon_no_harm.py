"""Watched, explained and unwatched runs end with the same bits."""

import pytest
from harness import run_source

NET = """
import hashlib
class Net(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.stem = nn.HybridSequential()
        self.stem.add(nn.Conv2D(16, 3, padding=1), nn.BatchNorm(), nn.Activation("relu"))
        self.branch = nn.Conv2D(16, 3, padding=1)
        self.head = nn.HybridSequential()
        self.head.add(nn.MaxPool2D(), nn.Dense(32), nn.BatchNorm(), nn.Dropout(0.2), nn.Dense(3))
        self.idle = nn.Dense(3)
    def hybrid_forward(self, F, x):
        h = self.stem(x)
        h = F.relu(self.branch(self.branch(h)) + h)
        return self.head(h) + self.idle(x) * {scale}
net = Net()
"""
SEQUENCES = """
import hashlib
net = nn.HybridSequential()
net.add(nn.HybridLambda(lambda F, x: x.reshape((0, 0, -1))))
net.add(gluon.rnn.LSTM(8, 2, dropout=0.3, layout="NTC", input_size=144), nn.Dense(6, flatten=False), nn.BatchNorm())
net.add(nn.Dropout(0.3), nn.HybridLambda(lambda F, x: x * {scale}), nn.Dense(3))
"""
TRAIN = """
net.initialize(mx.init.Xavier())
{hybridize}
trainer = gluon.Trainer(net.collect_params(), "adam", {{"learning_rate": 0.01}})
for step in range(30):
    x = nd.random.normal(shape=(8, 3, 12, 12))
    with autograd.record():
        loss = (net(x) - 1).square().sum(axis=1)
    loss.backward()
    trainer.step(8)
    if step % 7 == 0:
        net(x)
state = [p.data() for p in net.collect_params().values()] + [nd.random.uniform(shape=4)]
print(hashlib.sha256(b"".join(array.asnumpy().tobytes() for array in state)).hexdigest())
"""
MODES = [
    "",
    "net.hybridize()",
    "net.hybridize(static_alloc=True)",
    "net.hybridize(static_alloc=True, static_shape=True)",
]


@pytest.mark.parametrize("hybridize", MODES)
@pytest.mark.parametrize("scale", [1, 0], ids=["healthy", "probed"])
@pytest.mark.parametrize("net", [NET, SEQUENCES], ids=["convolutions", "sequences"])
def test_same_bits_with_dropout_and_batch_norm(net, scale, hybridize):
    source = net.format(scale=scale) + TRAIN.format(hybridize=hybridize)
    bare = run_source(source, watched=False)
    for options in ({}, {"opening_ops": 0, "history": True, "keep": ("*",)}, {"explain": True}):
        watched = run_source(source, **options)
        assert (watched.stdout, watched.error, watched.report.complete) == (bare.stdout, None, True), options
        assert "failed" not in str(watched.report.explanation)
        assert {finding.code for finding in watched.alarms} == (set() if scale else {"zero-gradient"})


@pytest.mark.parametrize("hybridize", MODES)
def test_the_failure_of_an_op_is_raised_at_the_users_own_line_or_not_at_all(hybridize):
    """The engine raises it once, to whoever first waits for the result."""
    source = f"""
        net = nn.HybridLambda(lambda F, x: F.take(x * 2, x, mode="raise") + 1)
        {hybridize}
        with autograd.record():
            unread, read = net(nd.full(3, 7)), net(nd.full(3, 9)) * 2
        try:
            read.asnumpy()
        except mx.MXNetError as error:
            print("out of bound" in str(error))
    """
    bare, watched = run_source(source, watched=False), run_source(source)
    assert (bare.stdout, bare.error) == ("True\n", None)
    assert (watched.stdout, watched.error, watched.report.complete) == ("True\n", None, True)


@pytest.mark.parametrize("attempt", range(6))
def test_forking_while_another_thread_is_traced_does_not_hang(attempt):
    """It is a race, which an unguarded fork loses about one time in three."""
    source = """
        import faulthandler, os, sys, threading
        faulthandler.dump_traceback_later(60, exit=True, file=sys.__stderr__)
        started = threading.Event()
        def prefetch():
            x = nd.ones((100, 100))
            for _ in range(200):
                started.set()
                nd.dot(x, x)
        thread = threading.Thread(target=prefetch)
        thread.start()
        started.wait()
        for _ in range(8):
            if not (child := os.fork()):
                os._exit(0)
            os.waitpid(child, 0)
        thread.join()
        print("done")
    """
    assert run_source(source).stdout == "done\n"


def test_a_weight_is_not_read_while_an_op_is_reading_it():
    """MKL-DNN may be rearranging it then."""
    source = """
        import time
        from gradwhy.observe.gluon import measure
        class Slow(mx.operator.CustomOp):
            def forward(self, is_train, req, in_data, out_data, aux):
                time.sleep(0.3)
                print("op")
        @mx.operator.register("slow")
        class SlowProperty(mx.operator.CustomOpProp):
            def create_operator(self, *_):
                return Slow()
        weight = nd.ones(3)
        nd.Custom(weight, op_type="slow")
        print(measure.largest(weight))
        nd.waitall()
    """
    assert run_source(source, watched=False).stdout == "op\n1.0\n"


def test_the_users_own_op_hook_goes_on_hearing():
    hook = "heard = []; net.hybridize(); net.register_op_hook(lambda name, *_: heard.append(name))"
    source = NET.format(scale=1) + TRAIN.format(hybridize=hook) + "print(len(heard))"
    assert run_source(source).stdout == run_source(source, watched=False).stdout


@pytest.mark.parametrize(
    "part, method",
    [
        ("tracker", "collect"),
        ("tracker", "pass_over"),
        ("tracker", "_note_fed"),
        ("tracer", "invoked"),
        ("tracer", "after_cached"),
        ("model_scan", "refresh"),
    ],
)
def test_a_failure_of_ours_leaves_training_and_the_fresh_flags_alone(part, method):
    def sabotage(observer):
        setattr(getattr(observer, part), method, eval(compile("lambda *a, **k: 1 / 0", "<string>", "eval")))

    source = """
        nets = [nn.Dense(2) for _ in range(3)]
        params = [p for net in nets for p in net.collect_params().values()]
        for net in nets:
            net.initialize()
        nets[0].hybridize()
        trainer = gluon.Trainer(params, "sgd")
        for _ in range(5):
            x = nd.random.normal(shape=(4, 3))
            with autograd.record():
                first, second = nets[0](x.copy()).square(), nets[1](x) * nd.BlockGrad(nets[2](x))
            first.backward()
            second.backward()
            trainer.step(4)
        print([p.data().asnumpy().tobytes() for p in params])
    """
    watched = run_source(source, sabotage=sabotage)
    assert (watched.stdout, watched.error) == (run_source(source, watched=False).stdout, None)
    assert not watched.report.complete
