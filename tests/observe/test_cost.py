"""Cost, in Python calls and in memory, and never in seconds."""

import sys

import pytest
from answers import check_faulty, check_healthy
from command import gradwhy, write
from harness import run_source

COUNTING = """
import sys
def calls(action):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    action()
    sys.setprofile(None)
    return events.count("call") + events.count("c_call")
"""
PEAK = """
def peak():
    return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) // 1024
start = peak()
"""
SWEEP = """
kept = []
def train(net, optimizer, steps=3, activation=torch.tanh):
    for step in range(steps):
        optimizer.zero_grad()
        net[1](activation(net[0](torch.randn(8, 4)))).square().mean().backward()
        optimizer.step()
def trial():
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
    train(net, optimizer)
    kept.append((net, optimizer))
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_a_trial_costs_no_more_for_every_finished_model_that_is_kept():
    outcome = run_source(COUNTING + SWEEP + "print(*(calls(trial) for _ in range(150)))")
    counts = [int(word) for word in outcome.stdout.split()]
    assert min(counts[140:]) < 1.3 * min(counts[20:30])
    check_healthy(outcome)
    assert list(outcome.statuses.values()) == ["learning"] * 600


def test_a_finished_model_is_watched_again_when_it_is_trained_again():
    again = "for _ in range(30): trial()\ntrain(*kept[0], 60, lambda h: h.detach())"
    check_faulty(run_source(SWEEP + again, opening_ops=0), ["graph-cut"], ["h.detach()"])
    check_healthy(run_source(SWEEP + "for _ in range(30): trial()\nfor pair in kept * 3: train(*pair, 1)"))


def test_a_long_generation_stops_paying_for_a_spent_trace():
    source = f"""{COUNTING}
net, x = nn.Linear(8, 8), torch.randn(1, 8)
def generate(tokens):
    for _ in range(tokens):
        net(x).tanh().argmax()
with torch.no_grad():
    generate(1000)
    print(calls(lambda: generate(100)), "gradwhy" in nn.Module._call_impl.__code__.co_filename)
"""
    spent = run_source(source, sabotage=lambda observer: setattr(observer.mode, "allowance", 500))
    assert spent.stdout == run_source(source, watched=False).stdout


@on_linux
@pytest.mark.parametrize("batch", ["data[rows]", "torch.as_tensor(file)[rows]", "torch.from_numpy(file)[:2000][rows]"])
def test_a_memory_mapped_data_set_is_not_read_whole(batch):
    outcome = run_source(f"""{PEAK}
file = np.lib.format.open_memmap("data.npy", mode="w+", dtype="f4", shape=(16_000_000, 8))  # 512 MB, and sparse
file[:1000] = np.random.randn(1000, 8)
data, net = torch.from_numpy(file), nn.Linear(8, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
for step in range(5):
    rows = torch.randint(1000, (32,))
    output = net({batch})
    output.detach().numpy()
    optimizer.zero_grad()
    (output - 1).square().mean().backward()
    optimizer.step()
print(peak() - start)
""")
    check_healthy(outcome)
    assert int(outcome.stdout) < 200


@on_linux
def test_the_figures_of_a_large_embedding_take_little_memory():
    source = f"""{PEAK}
table = nn.Embedding(1_600_000, 16)  # 100 MB
optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
for step in range(3):
    optimizer.zero_grad()
    table(torch.randint(3000, (32,))).square().mean().backward()
    optimizer.step()
print(peak() - start)
"""
    assert int(run_source(source, history=True).stdout) < int(run_source(source, watched=False).stdout) + 50


@pytest.mark.slow
@pytest.mark.parametrize("start", ["spawn", "forkserver", "fork"])
def test_a_loader_worker_is_not_traced(tmp_path, start):
    source = f"""
        import torch
        class Modes(list):
            def __getitem__(self, _):
                return torch._C._len_torch_function_stack()
        if __name__ == "__main__":
            print(*torch.utils.data.DataLoader(Modes([0]), None, num_workers=1, multiprocessing_context="{start}"))
    """
    write(tmp_path, source, training=False)
    assert gradwhy(tmp_path, "run", "train.py").stdout == "0\n"


ACTING = """
net, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(16, 8)
optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
def act(times):
    for _ in range(times):
        with torch.no_grad():
            net(x).argmax()
act(300)
print(calls(lambda: act(100)))
for step in range(60):
    optimizer.zero_grad()
    F.mse_loss(net[2](net[:2](x){cut}), x[:, :1]).backward()
    optimizer.step()
"""


def test_a_warm_up_is_not_traced_over_and_over_and_the_training_after_it_is():
    source = COUNTING + ACTING.format(cut="")
    watched, bare = run_source(source), run_source(source, watched=False)
    assert int(watched.stdout) < 1.5 * int(bare.stdout)
    check_healthy(watched)
    check_faulty(run_source(COUNTING + ACTING.format(cut=".detach()")), ["graph-cut"], [".detach()"])


UNROLLED = """
cell, head = nn.RNNCell(1, 4), nn.Linear(4, 1)
optimizer = torch.optim.Adam([*cell.parameters(), *head.parameters()], lr=0.01)
for step in range(20):
    state, loss = None, 0
    for value in torch.randn(600, 2, 1):
        state = cell(value, state)
        loss = loss + (head(state.detach() if step >= {late} else state) - value).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_a_long_unroll_is_traced_twice_unless_a_symptom_asks_for_more():
    healthy = run_source(UNROLLED.format(late=99))
    assert healthy.processes[0].traces <= 2 and not healthy.alarms
    check_faulty(run_source(UNROLLED.format(late=8)), ["graph-cut"], ["state.detach()"])


MANY = """
layers = nn.ModuleList(nn.Linear(4, 1) for _ in range(250))
optimizer = torch.optim.Adam(layers.parameters(), lr=0.05)
for step in range(30):
    x = torch.randn(16, 4)
    outputs = [layer(x) for layer in layers]
    outputs[0] = outputs[0].sign() if step >= {late} else outputs[0]
    optimizer.zero_grad()
    F.mse_loss(torch.stack(outputs).mean(0), x[:, :1]).backward()
    optimizer.step()
"""


def test_very_many_tensors_are_measured_less_often_unless_a_symptom_asks_for_more():
    (healthy,) = run_source(MANY.format(late=99)).processes
    assert healthy.traces <= 4 and 4 <= max(each.zero.samples for each in healthy.parameters.values()) <= 10
    check_faulty(run_source(MANY.format(late=5)), ["zero-gradient"], ["sign()"])


GAN = """
critic, generator = nn.Linear(4, 1), nn.Linear(4, 4)
first, second = (torch.optim.Adam(net.parameters(), lr=1e-3) for net in (critic, generator))
error, ones = F.binary_cross_entropy_with_logits, torch.ones(16, 1)
for step in range(400):
    fake = generator(torch.randn(16, 4))
    first.zero_grad()
    (error(critic(torch.randn(16, 4)), ones) + error(critic(fake.detach()), 1 - ones)).backward()
    first.step()
    second.zero_grad()
    error(critic(fake), ones).backward()
    second.step()
"""


def test_a_gan_at_chance_is_not_traced_to_see_whether_it_beats_a_constant():
    outcome = run_source(GAN, opening_ops=0)
    assert not outcome.alarms and outcome.processes[0].traces < 30


def test_the_closure_of_a_heavy_model_asks_for_no_more_traces():
    source = """
    layers, x = nn.ModuleList(nn.Linear(4, 1) for _ in range(250)), torch.randn(16, 4)
    optimizer = torch.optim.LBFGS(layers.parameters(), lr=0.1, max_iter=3)
    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(torch.stack([layer(x) for layer in layers]).mean(0), x[:, :1])
        loss.backward()
        return loss
    for _ in range(3):
        optimizer.step(closure)
    """
    outcome = run_source(source)
    assert outcome.processes[0].traces <= 2 and not outcome.alarms
