import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from answers import check_healthy
from command import python
from harness import run_source
from torch import nn

from gradwhy import snapshot, ste
from gradwhy.errors import InputError

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
AWKWARD = [1e8, -1e8, 6e4, 0.3, -0.3, 2.5, 1e-7, 0.0, -0.0, math.inf, -math.inf, math.nan]


def bits(tensor):
    return tensor.dtype, tensor.detach().contiguous().view(torch.uint8).tolist()


def points(dtype=torch.float32):
    return torch.tensor([-1.5, -0.25, 0.5, 2.0], dtype=dtype, requires_grad=True)


def slope(x):
    return 1 - x.detach().tanh() ** 2


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("fn", [torch.sign, torch.round, torch.neg, lambda x: x])
@pytest.mark.parametrize("backward", [None, torch.tanh])
def test_ste_is_exact_bit_for_bit(dtype, fn, backward):
    x = torch.tensor(AWKWARD).to(dtype).requires_grad_()
    assert bits(ste(fn, x, backward)) == bits(fn(x))


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_gradient_is_the_identity_at_any_value(dtype):
    x = torch.tensor(AWKWARD).to(dtype).requires_grad_()
    arriving = torch.arange(len(x), dtype=dtype)
    ste(torch.sign, x).backward(arriving)
    assert torch.equal(x.grad, arriving)


def test_weights_in_backward_get_a_gradient_and_those_in_fn_do_not():
    x, inside_fn, inside_backward = points(), nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
    ste(lambda x: x.sign() * inside_fn, x, lambda x: torch.tanh(inside_backward * x)).sum().backward()
    torch.testing.assert_close(x.grad, slope(x))
    torch.testing.assert_close(inside_backward.grad, (slope(x) * x).sum())
    assert inside_fn.grad is None


@pytest.mark.parametrize(
    ("fn", "given", "returned"),
    [
        (lambda x: x > 0, torch.float16, torch.float16),
        (lambda x: x.to(torch.int8), torch.bfloat16, torch.bfloat16),
        (lambda x: x.long() + 3001, torch.bfloat16, torch.float32),
        (lambda x: x.long(), torch.float64, torch.float64),
        (lambda x: x.half(), torch.float32, torch.float16),
        (lambda x: x.double() / 3, torch.float32, torch.float64),
        (lambda x: torch.from_numpy(x.numpy().round()), torch.float32, torch.float32),
    ],
)
def test_fn_may_return_another_dtype(fn, given, returned):
    x = points(given)
    y = ste(fn, x)
    y.sum().backward()
    assert y.dtype == returned
    assert y.tolist() == fn(x.detach()).tolist()
    assert bits(x.grad) == bits(torch.ones_like(x))


@pytest.mark.parametrize("fn", [torch.sign, lambda x: x, lambda x: x.view(-1)])
def test_the_result_can_be_changed_in_place(fn):
    x = points()
    ste(fn, x).mul_(3).sum().backward()
    assert torch.equal(x, points())
    assert x.grad.tolist() == [3] * 4


def test_ste_without_gradients():
    with torch.inference_mode():
        assert ste(torch.sign, points(), torch.tanh).tolist() == [-1, -1, 1, 1]
    assert not ste(torch.sign, points().detach()).requires_grad


def test_ste_under_autocast():
    x, mix = torch.randn(3, 4, requires_grad=True), torch.randn(4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        y = ste(lambda x: x @ mix, x, torch.tanh)
        assert bits(y) == bits(x @ mix)
    y.sum().backward()
    assert y.dtype == torch.bfloat16
    torch.testing.assert_close(x.grad, slope(x), atol=1e-2, rtol=0)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_ste_compiles_into_one_graph(backend):
    def three(x):
        return ste(torch.round, x), ste(lambda x: x > 0, x, torch.tanh), ste(lambda x: x, x).mul_(2)

    compiled = torch.compile(three, backend=backend, fullgraph=True)
    x = torch.tensor(AWKWARD[:-1], requires_grad=True)
    results = compiled(x)
    sum(results).sum().backward()
    torch.testing.assert_close(x.grad, 3 + slope(x))
    with torch.no_grad():
        for outputs in (results, compiled(x)):
            assert [bits(y) for y in outputs] == [bits(x.round()), bits((x > 0).float()), bits(2 * x)]


@pytest.mark.slow
def test_ste_compiles_at_its_first_use_in_a_process(tmp_path):
    program = """
import torch, gradwhy
x = torch.tensor([-2.0, 3.0], requires_grad=True)
y = torch.compile(lambda x: gradwhy.ste(torch.sign, x), backend="eager", fullgraph=True)(x)
y.sum().backward()
print(y.tolist(), x.grad.tolist())
"""
    assert python(tmp_path, "-c", program).stdout == "[-1.0, 1.0] [1.0, 1.0]\n"


def test_ste_under_function_transforms():
    def total(x):
        return ste(torch.sign, x, torch.tanh).sum()

    x = torch.randn(3, 4)
    assert torch.equal(torch.vmap(lambda row: ste(torch.sign, row), in_dims=1, out_dims=1)(x), x.sign())
    torch.testing.assert_close(torch.func.grad(total)(x), slope(x))
    torch.testing.assert_close(torch.vmap(torch.func.grad(total))(x), slope(x))
    torch.testing.assert_close(torch.func.jacfwd(total)(x), slope(x))


def test_function_transforms_inside_a_compiled_region_keep_the_gradient():
    def total(x):
        return ste(torch.sign, x, torch.tanh).sum()

    compiled = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    x = torch.randn(3, 4, requires_grad=True)
    compiled(torch.vmap(total))(x).sum().backward()
    torch.testing.assert_close(x.grad, slope(x))
    torch.testing.assert_close(compiled(torch.vmap(torch.func.grad(total)))(x), slope(x))


@pytest.mark.parametrize("backward", [None, torch.tanh])
def test_double_backward(backward):
    x = points()
    (first,) = torch.autograd.grad(ste(torch.sign, x, backward).square().sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    one, two = (slope(x), -2 * x.tanh() * slope(x)) if backward else (torch.ones(4), 0)
    torch.testing.assert_close(second, 2 * one**2 + 2 * x.sign() * two)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.argmax, points()), r"fn \(argmax\) changed the shape from \(4,\) to \(\)"),
        ((functools.partial(torch.unsqueeze, dim=0), points()), r"fn \(unsqueeze\) .* to \(1, 4\)"),
        ((torch.sign, points(), torch.sum), r"backward \(sum\) changed the shape"),
        ((torch.sort, points()), r"fn \(sort\) must return a tensor"),
        ((torch.sign, points(), torch.isnan), r"backward \(isnan\) returned a tensor of torch.bool"),
        ((points(), torch.sign), "fn must be a function"),
        ((torch.sign, points(), "tanh"), "backward must be a function"),
        ((torch.sign, torch.arange(3)), "x must be a floating-point tensor, not a tensor of torch.int64"),
        ((torch.sign, [1.0]), "x must be a floating-point tensor, not list"),
    ],
)
def test_ste_names_bad_input(arguments, message):
    with pytest.raises(InputError, match=message):
        ste(*arguments)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))


@torch.no_grad()
def shift(model, by):
    for parameter in model.parameters():
        parameter += by


def same_state(model, state):
    return all(torch.equal(value, state[name]) for name, value in model.state_dict().items())


def test_distance_and_its_gradient(model):
    start = snapshot(model)
    assert start.distance() == 0
    shift(model, 0.5)
    start.distance().backward()
    assert start.distance().item() == pytest.approx(30 * 0.25)
    for parameter in model.parameters():
        torch.testing.assert_close(parameter.grad, torch.ones_like(parameter))


def test_distance_over_a_glob(model):
    start = snapshot(model)
    shift(model, 1)
    start.distance("0.*").backward()
    assert [name for name, p in model.named_parameters() if p.grad is not None] == ["0.weight", "0.bias"]
    assert start.distance(glob="bias").item() == pytest.approx(9)
    with pytest.raises(InputError, match=r"no parameter matches '0.wieght'; the nearest are 0.weight"):
        start.distance("0.wieght")
    with pytest.raises(InputError, match="needs a string"):
        start.distance(model)


def test_tied_weights_count_once_under_either_name(model):
    model[2].weight = model[0].weight
    start = snapshot(model)
    model[0].weight.data += 1
    assert [start.distance(glob).item() for glob in (None, "weight", "0.*", "2.*")] == pytest.approx([9] * 4)
    assert start.changed() == ["0.weight"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("by", [1e-5, 300])
def test_distance_in_half_precision_neither_vanishes_nor_overflows(dtype, by):
    layer = nn.Linear(100, 100, bias=False, dtype=dtype)
    nn.init.zeros_(layer.weight)
    start = snapshot(layer)
    shift(layer, by)
    with torch.autocast("cpu", dtype):
        assert start.distance().item() == pytest.approx(layer.weight.double().square().sum().item(), rel=1e-5)


def test_complex_integer_and_infinite_parameters():
    values = torch.tensor([1j]), torch.tensor([1], dtype=torch.uint8), torch.tensor([-math.inf, math.nan, 1])
    odd = nn.ParameterList(nn.Parameter(value, requires_grad=False) for value in values)
    start = snapshot(odd)
    assert (start.distance(), start.changed()) == (0, [])
    odd[0].add_(3 + 4j), odd[1].sub_(1), odd[2].add_(2)
    assert (start.distance(), start.changed()) == (25 + 1 + 4, ["0", "1", "2"])


def test_a_cast_is_no_movement_and_does_not_round_the_start(model):
    state, start = copy.deepcopy(model.state_dict()), snapshot(model)
    model.half()
    with torch.inference_mode():
        assert (start.distance(), start.changed()) == (0, [])
    start.distance().backward()
    assert model[0].weight.grad.dtype == torch.float16
    model.float()
    start.restore()
    assert same_state(model, state)


def test_it_follows_the_model_to_a_device_with_one_copy(model):
    def copies():
        with torch.profiler.profile() as profile:
            assert start.distance().device.type == "meta"
        return sum(event.name == "aten::_to_copy" for event in profile.events())

    state, start = copy.deepcopy(model.state_dict()), snapshot(model)
    model.to("meta")
    assert [copies(), copies()] == [6, 0]
    with pytest.raises(InputError, match=r"0\.weight is on the meta device"):
        start.restore()
    model.to_empty(device="cpu")
    start.restore()
    assert same_state(model, state)


def test_restore_keeps_the_optimizer_valid_and_can_be_repeated(model):
    state, start = copy.deepcopy(model.state_dict()), snapshot(model)
    optimizer = torch.optim.SGD(model[2].parameters(), lr=0.1)
    for _ in range(2):
        F.mse_loss(model(torch.randn(8, 3)), torch.randn(8, 3)).backward()
        optimizer.step()
        assert start.changed() == ["2.weight", "2.bias"]
        start.restore()
        assert same_state(model, state)


def test_restore_can_leave_buffers_alone(model):
    start = snapshot(model)
    shift(model, 1)
    model(torch.randn(8, 3))
    start.restore(buffers=False)
    assert (start.changed(), model[1].num_batches_tracked) == ([], 1)


def test_restore_with_unusual_buffers(model):
    model.register_buffer("expanded", torch.ones(1).expand(3))
    model.register_buffer("sparse", torch.eye(2).to_sparse())
    start = snapshot(model)
    model.sparse.mul_(2)
    with torch.inference_mode():
        model[1].running_mean = torch.ones(3)
    start.restore()
    assert model[1].running_mean.tolist() == [0, 0, 0]
    assert torch.equal(model.sparse.to_dense(), torch.eye(2))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("bias", lambda m: nn.Parameter(torch.ones(1)), r"parameter 2.bias changed its shape from \(3,\) to \(1,\)"),
        ("bias", lambda m: None, "parameter 2.bias was removed"),
        ("gain", lambda m: nn.Parameter(torch.ones(1)), "parameter 2.gain was added"),
        ("weight", lambda m: m[0].weight, "parameter 2.weight was tied to 0.weight"),
    ],
)
@pytest.mark.parametrize("method", ["distance", "changed", "restore"])
def test_a_rebuilt_model_is_named_and_left_alone(model, name, value, message, method):
    start = snapshot(model)
    shift(model, 1)
    setattr(model[2], name, value(model))
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(InputError, match=message):
        getattr(start, method)()
    assert same_state(model, state)


def test_a_lost_tie_is_named(model):
    model[2].weight = model[0].weight
    start = snapshot(model)
    model[2].weight = nn.Parameter(torch.ones(3, 3))
    with pytest.raises(InputError, match=r"2\.weight was untied from 0\.weight"):
        start.distance()


@pytest.mark.parametrize(
    ("buffer", "message"),
    [(torch.ones(5), r"changed its shape.*buffers=False"), (torch.ones(1).expand(3), "is an expanded view")],
)
def test_a_buffer_that_cannot_be_written_stops_every_write(model, buffer, message):
    start = snapshot(model)
    shift(model, 1)
    model[1].running_mean = buffer
    with pytest.raises(InputError, match=rf"1\.running_mean {message}"):
        start.restore()
    assert len(start.changed()) == 6


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Linear(1, 1).state_dict(), "needs a torch.nn.Module, not OrderedDict"),
        (nn.ReLU, "ReLU has no parameters"),
        (lambda: nn.LazyLinear(1), "weight has no values yet"),
        (lambda: nn.Linear(1, 1, device="meta"), "weight is on the meta device"),
    ],
)
def test_snapshot_names_bad_input(build, message):
    with pytest.raises(InputError, match=message):
        snapshot(build())


@pytest.mark.parametrize(
    ("loss", "afterwards"),
    [
        ("F.mse_loss(head(gradwhy.ste(torch.sign, body(x))), y)", ""),
        ("F.mse_loss(head(gradwhy.ste(lambda h: h > 0, body(x), torch.sigmoid)), y)", ""),
        ("F.mse_loss(F.linear(body(x), gradwhy.ste(torch.sign, head.weight), head.bias), y)", ""),
        ("F.mse_loss(model(x), y) + 0.1 * start.distance()", "print(start.changed())"),
        ("F.mse_loss(model(x), y) + 0.1 * start.distance('0.*')", "start.restore()"),
    ],
)
def test_the_remedies_raise_no_alarm(loss, afterwards):
    outcome = run_source(f"""
        import gradwhy
        body, head = model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
        x, y = torch.randn(32, 4), torch.randn(32, 1)
        start = gradwhy.snapshot(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for _ in range(20):
            optimizer.zero_grad()
            loss = {loss}
            loss.backward()
            optimizer.step()
        {afterwards}
    """)
    check_healthy(outcome)
    assert set(outcome.statuses.values()) == {"learning"}
