"""Training in threads, and watching that is nested or repeated."""

import threading

import pytest
import torch
from command import report, write
from harness import in_fork
from in_process import Training, alarms_of, traces_in_torch
from jobs import RUN, SIGN_LINE, faults_in, slow, steps_in

import gradwhy


def in_thread(action):
    results = []
    thread = threading.Thread(target=lambda: results.append(action()))
    thread.start()
    thread.join()
    return results[0]


@pytest.fixture
def unpatched_afterwards():
    yield
    assert not traces_in_torch()


@pytest.mark.parametrize("fault", [False, True])
def test_training_in_a_thread(unpatched_afterwards, fault):
    with gradwhy.watch() as run:
        bits = in_thread(lambda: Training(fault).run(30))
    assert bits == Training(fault).run(30)
    assert (run.report.steps, run.report.complete, alarms_of(run)) == (30, True, ["zero-gradient"] * fault)


def test_backward_in_two_threads_at_once_is_admitted(unpatched_afterwards):
    first, second = Training(), Training()
    with gradwhy.watch() as run:
        hook = first.net.bias.register_hook(lambda _: in_thread(lambda: second.run(1)) and None)
        bits = first.run(10)
    hook.remove()
    assert bits == second.run(0) == Training().run(10)
    assert (run.report.complete, alarms_of(run)) == (False, [])


def test_a_process_that_can_start_no_thread_trains_on(tmp_path):
    def child():
        threading.stack_size(1 << 60)  # more than there is
        with gradwhy.watch(save=tmp_path / "run"):
            return Training().run(30)

    assert in_fork(child) == Training().run(30)
    assert steps_in(tmp_path / "run") == 30


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)])
def test_watches_can_stop_in_any_order(unpatched_afterwards, order):
    training = Training()
    runs = [gradwhy.watch(keep="*").start() for _ in order]
    assert traces_in_torch()
    for number in order:
        bits = training.run(4)
        runs[number].stop()
    assert bits == Training().run(12)
    assert [(runs[number].report.verdict, runs[number].report.steps) for number in order] == [
        ("learning", steps) for steps in (4, 8, 12)
    ]


def test_watching_again_and_again(unpatched_afterwards):
    training, resumed = Training(fault=True), gradwhy.watch()
    for _ in range(2):
        with gradwhy.watch() as fresh, resumed:
            training.run(12)
        assert (fresh.report.steps, alarms_of(fresh)) == (12, ["zero-gradient"])
    assert (resumed.report.steps, alarms_of(resumed)) == (24, ["zero-gradient"])


@pytest.mark.parametrize("begin", [gradwhy.watch, gradwhy.explain])
def test_tensors_can_be_swapped_during_a_run_and_after_it(begin):
    training = Training()
    inside, outside = (torch.ones(2, 3, requires_grad=True) * 2)[0], (torch.ones(2, 3, requires_grad=True) * 3)[0]
    run = begin()  # it lives on after it has ended
    with run:
        assert (inside + outside).sum() == 15
        torch.utils.swap_tensors(inside, torch.zeros(3))
        training.run(4)
        training.optimizer.zero_grad()
    for tensor in (outside, training.net.bias.requires_grad_(False)):
        torch.utils.swap_tensors(tensor, torch.zeros_like(tensor))
    assert not (inside.any() or outside.any() or training.net.bias.any())


def test_a_run_carries_on_with_weights_that_were_swapped_while_it_had_stopped():
    training = Training()
    with gradwhy.watch() as run:
        training.run(12)
    torch.utils.swap_tensors(training.net.weight, torch.nn.Parameter(training.net.weight.detach().clone()))
    with run:
        bits = training.run(12)
    assert bits == Training().run(24)
    assert [p.status for p in run.report.parameters if p.status != "frozen"] == ["learning"] * 2


def test_a_patch_that_someone_lays_over_ours_is_kept(unpatched_afterwards):
    with gradwhy.watch():
        ours = torch.Tensor.backward
        theirs = torch.Tensor.backward = lambda *args, **kwargs: ours(*args, **kwargs)
    assert torch.Tensor.backward is theirs
    bits = Training().run(3)
    torch.Tensor.backward = ours
    with gradwhy.watch():  # which clears away what is left of the first
        assert Training().run(3) == bits


@slow
def test_watch_inside_gradwhy_run(tmp_path, launch):
    source = """
        import gradwhy
        for _ in range(2):
            with gradwhy.watch() as run:
                for _ in range(15): step(fault=True)
            print([(finding.code, finding.site.line) for finding in run.report.findings])
        for _ in range(15): step(fault=True)
    """
    write(tmp_path, source)
    job = launch(*RUN, "train.py")
    expected = [("zero-gradient", SIGN_LINE)]
    assert (job.end(), job.stdout) == (1, f"{expected}\n" * 2)
    assert faults_in(report(tmp_path)) == expected
