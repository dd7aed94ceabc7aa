"""Under `static_shape` on several contexts, the first step races with backward, and watching must not decide it."""

import pytest
from answers import check_faulty, check_healthy
from harness import run_source

SCRIPT = """
import hashlib, time
class Slow(mx.operator.CustomOp):
    # Holds the first backward up, so that the copy wins unless someone waits.
    delay = {delay}
    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], in_data[0])
    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        time.sleep(Slow.delay)
        Slow.delay = 0
        self.assign(in_grad[0], req[0], out_grad[0])
@mx.operator.register("slow")
class SlowProperty(mx.operator.CustomOpProp):
    def create_operator(self, *_):
        return Slow()
contexts = [mx.cpu(0), mx.cpu(1)]
body, head = nn.HybridSequential(), nn.Dense(1)
body.add(nn.Dense(8, use_bias=False), nn.BatchNorm(), nn.Activation("tanh"))
net = nn.HybridSequential()
net.add(body, head)
net.initialize(mx.init.Xavier(), ctx=contexts)
net.hybridize(static_alloc=True, static_shape=True)
trainer = gluon.Trainer(net.collect_params(), "sgd", {{"learning_rate": 0.1}})
for step in range(20):
    parts = gluon.utils.split_and_load(nd.random.normal(shape=(16, 4)), contexts)
    with autograd.record():
        losses = [({output} - 1).square() for x in parts]
    for loss in losses:
        loss.backward()
        {between}
    {update}
arrays = [array for p in net.collect_params().values() for array in p.list_data()]
print(hashlib.sha256(b"".join(array.asnumpy().tobytes() for array in arrays)).hexdigest())
"""
SLOW = {"delay": 1, "output": 'nd.Custom(net(x), op_type="slow")'}


def script(delay=0, output="net(x)", between="", update="trainer.step(16)"):
    return SCRIPT.format(delay=delay, output=output, between=between, update=update)


def test_the_same_bits_whether_or_not_the_program_waits():
    results = set()
    for between in ("", "nd.waitall()"):
        source = script(between=between, **SLOW)
        bare, watched = run_source(source, watched=False), run_source(source, history=True)
        assert watched.stdout == bare.stdout
        check_healthy(watched)
        assert (watched.report.steps, watched.report.backwards) == (20, 40)
        assert set(watched.statuses.values()) == {"learning"}
        results.add(bare.stdout)
    assert len(results) == 2, "there was no race to decide"


def test_the_same_bits_with_an_update_in_two_calls():
    source = script(update="trainer.allreduce_grads(); trainer.update(16)", **SLOW).replace(
        "0.1})", "0.1}, update_on_kvstore=False)"
    )
    watched = run_source(source)
    check_healthy(watched)
    assert watched.stdout == run_source(source, watched=False).stdout


@pytest.mark.parametrize(
    "fault, code, at",
    [
        ({"output": "head(body(x).detach())"}, "graph-cut", "detach"),
        ({"output": "net(x).detach()"}, "graph-cut", "detach"),
        ({"output": "head(body(x).sign())"}, "zero-gradient", "sign"),
        ({"output": "(net(x) - 9).log()"}, "non-finite", "log"),
        ({"update": "pass"}, "step-missing", "backward"),
    ],
    ids=["step-raises", "backward-raises", "zero", "nan", "no-step"],
)
def test_a_fault_in_that_step_is_still_found(fault, code, at):
    check_faulty(run_source(script(**fault)), [code], [at])
