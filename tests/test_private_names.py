"""Each private name of torch still does what `observe/torch/private.py` takes it to do."""

import importlib
import inspect

import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from gradwhy.observe.torch import ops, private


def test_mode_stack():
    with BaseTorchFunctionMode() as mode:
        assert private.mode_stack() == [mode]
        with private.without_overrides():
            assert not torch.overrides.has_torch_function([torch.ones(1)])
        private.set_mode_stack([])
        assert not torch.overrides.has_torch_function([torch.ones(1)])
        private.set_mode_stack([mode])


def test_default_device_mode():
    torch.set_default_device("cpu")
    try:
        assert private.mode_stack() == [private.default_device_mode()]
    finally:
        torch.set_default_device(None)


def test_transforms_and_dispatch_modes():
    seen = []
    torch.vmap(lambda x: seen.append(private.in_transform()) or x)(torch.ones(2))
    assert (seen, private.in_transform(), private.has_dispatch_mode()) == ([True], False, False)
    with FlopCounterMode(display=False) as counter:
        assert private.has_dispatch_mode()
        with private.without_dispatch_modes():
            torch.ones(2, 2) @ torch.ones(2, 2)
    assert counter.get_total_flops() == 0


def test_inside_a_custom_function_and_the_engine():
    seen = []

    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            seen.append((private.in_custom_function(), private.in_autograd_engine()))
            return x * 2

        @staticmethod
        def backward(_, gradient):
            seen.append((private.in_custom_function(), private.in_autograd_engine()))
            return gradient

    Spy.apply(torch.ones((), requires_grad=True)).backward()
    assert seen == [(True, False), (False, True)]
    with torch.no_grad():
        assert not private.in_custom_function()


def test_sequence_numbers_versions_and_views():
    x = torch.ones(2, requires_grad=True)
    first = private.next_sequence_number()
    y = x * 2
    assert (private.sequence_number(y.grad_fn), private.next_sequence_number()) == (first, first + 1)
    assert (private.version(y), private.version(y.add_(1))) == (0, 1)
    assert (private.is_view(y[:1]), private.is_view(y)) == (True, False)
    assert private.sparse_values(torch.eye(2).to_sparse()).tolist() == [1, 1]


def test_saved_tensors_never_rerun_a_checkpoint():
    x = torch.ones(2, requires_grad=True)
    assert private.saved_tensors(x.log().grad_fn)["self"].tolist() == [1, 1]
    assert private.saved_tensors(checkpoint(torch.log, x, use_reentrant=False).grad_fn) == {}


def test_every_hazard_names_a_real_node_and_what_it_saves():
    x = torch.tensor([0.25, 0.5], requires_grad=True)
    results = [x.log(), x.log2(), x.log10(), x.log1p(), x.acos(), x.asin(), x.atanh(), x / x, x**0.5, x.std()]
    results += [x.sqrt(), x.rsqrt(), x.exp(), x.reciprocal()]
    assert {result.grad_fn.name() for result in results} == set(ops.HAZARDS)
    for result in results:
        assert not ops.HAZARDS[result.grad_fn.name()](private.saved_tensors(result.grad_fn)).any()


def test_module_internals():
    norm = nn.BatchNorm1d(2)
    assert (list(private.own_parameters(norm)), len(private.own_buffers(norm))) == (["weight", "bias"], 3)
    assert private.own_children(nn.Sequential(norm)) == {"0": norm}
    assert "detach()" in inspect.getsource(getattr(nn.Module, private.STATE_DICT_FUNCTION))
    assert hasattr(nn.Module, private.CALL_FUNCTION)
    assert private.variable_metaclass() is not type


def test_compiled_calls_can_be_bracketed():
    calls = []
    compiled = torch.compile(nn.Linear(1, 1), backend="eager")
    assert type(compiled.dynamo_ctx) is private.compile_context(importlib.import_module(private.COMPILER_MODULE))
    private.around_compiled_calls(compiled.dynamo_ctx, lambda: calls.append("in") or (lambda: calls.append("out")))
    compiled(torch.ones(1))
    assert calls == ["in", "out"]
