"""For random models and loops: the same bits, no alarm if they are healthy, and a planted fault found at its line."""

import programs
import pytest
from answers import check_faulty, check_healthy
from harness import run_source

FAULT_COUNT = len(programs.FAULTS)


def run_both_ways(source, traced_at_length):
    """With no opening trace, these small scripts are treated as a large one would be."""
    print(source)  # pytest shows it on a failure
    bare = run_source(source, watched=False)
    assert bare.error is None
    watched = run_source(source, **({} if traced_at_length else {"opening_ops": 0}))
    assert (watched.error, watched.stdout) == (None, bare.stdout)
    return watched


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_a_healthy_program_raises_no_alarm(seed):
    check_healthy(run_both_ways(programs.healthy(1000 + seed), seed % 2))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2 * FAULT_COUNT))
def test_a_planted_fault_is_found_at_its_line(seed):
    source, code = programs.faulty(seed)
    lap, place = divmod(seed, FAULT_COUNT)
    check_faulty(run_both_ways(source, (lap + place // 2) % 2), [code], [programs.MARK])


def test_a_zero_gradient_that_a_nan_brings_on_is_no_second_finding():
    """The derivative of `abs` at NaN is 0. Random programs showed it."""
    source = """
        net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(20):
            optimizer.zero_grad()
            hidden = net[0](torch.randn(8, 4)).sqrt()
            (net[1](hidden) - 1).abs().mean().backward()
            optimizer.step()
    """
    check_faulty(run_source(source), ["non-finite"], ["sqrt"])
