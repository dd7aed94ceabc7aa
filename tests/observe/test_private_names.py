"""Each private name of torch still does what `observe/torch/private.py` takes it to do."""

import importlib
import inspect

import pytest
import torch
from command import gradwhy, report, write
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from gradwhy import assert_learns, explain, watch
from gradwhy.observe.torch import nodes, ops, private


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


def test_only_a_fused_optimizer_skips_a_step_by_itself():
    weights = list(nn.Linear(2, 2).parameters())
    assert [private.skips_by_itself(torch.optim.Adam(weights, fused=fused)) for fused in (True, False)] == [True, False]


def test_each_spreading_node_hands_on_a_nan():
    ones, labels, layers = torch.ones(2, 2), torch.tensor([1, 1]), nn.functional
    operations = [
        *(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.LayerNorm(2), lambda x: nn.Conv1d(2, 1, 1)(x.view(1, 2, 2))),
        *(nn.ReLU(), nn.LeakyReLU(), nn.GELU(), nn.SiLU(), nn.Tanh(), nn.Sigmoid()),
        lambda x: -((0 * x + 1 - x) / 2).t().transpose(0, 1).permute(1, 0).mean(),
        lambda x: (x.view(1, 2, 2) @ ones).sum(),
        lambda x: layers.cross_entropy(x, labels),
        lambda x: layers.mse_loss(x, ones),
        lambda x: layers.binary_cross_entropy_with_logits(x, ones),
    ]
    results = [operation(torch.tensor([[torch.nan, 1], [2, 3]], requires_grad=True)) for operation in operations]
    assert all(result.isnan().any() for result in results)
    assert {node.name().rpartition("::")[2] for node in nodes.model_graph(results)} >= ops.SPREADING_NODES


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
    assert type(torch.autograd.Variable) is not type


def test_compiled_calls_can_be_bracketed():
    calls = []
    compiled = torch.compile(nn.Linear(1, 1), backend="eager")
    assert type(compiled.dynamo_ctx) is private.compile_context(importlib.import_module(private.COMPILER_MODULE))
    private.around_compiled_calls(compiled.dynamo_ctx, lambda: calls.append("in") or (lambda: calls.append("out")))
    compiled(torch.ones(1))
    assert calls == ["in", "out"]


def test_norms_and_modes():
    tensors = [torch.tensor([3.0, -4.0], dtype=torch.float16) * 1000, torch.tensor([torch.nan], dtype=torch.float16)]
    assert [str(norm.item()) for order in (2, torch.inf) for norm in private.norms(tensors, order)] == [
        "5000.0",
        "nan",
        "4000.0",
        "nan",
    ]
    with BaseTorchFunctionMode():
        assert private.has_function_mode()
    assert not private.has_function_mode()


def test_what_a_node_holds():
    x = torch.ones(2, 3, requires_grad=True)
    node = x.log().grad_fn
    assert [tensor.data_ptr() for tensor in private.held_tensors(node)] == [x.data_ptr()]
    assert (private.unpack_hooks(node), private.input_layouts(node)) == ([], [((2, 3), torch.float32)])
    assert len(private.unpack_hooks(checkpoint(torch.log, x, use_reentrant=False).grad_fn)) == 1
    assert [private.saved_reduction(nn.MSELoss(reduction=kind)(x, x).grad_fn) for kind in ("mean", "sum")] == [1, 2]
    assert nodes.edge_of(x)[0].variable is x
    assert private.base_of(x[0]) is x


def test_a_tensors_own_hooks():
    plain, retained, hooked = (torch.ones(1, requires_grad=True) * 2 for _ in range(3))
    retained.retain_grad()
    hooked.register_hook(print)
    assert [private.has_hooks(each) for each in (plain, retained, hooked)] == [False, True, True]


def test_a_version_can_be_put_back():
    x = torch.ones(1).add_(1)
    private.set_version(x, 0)
    assert private.version(x) == 0


def test_a_custom_functions_class_and_forward_hooks():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x * 2

    assert private.function_of(Double.apply(torch.ones(1, requires_grad=True)).grad_fn) is Double
    layer = nn.Linear(1, 1)
    assert not private.has_forward_hooks([layer])
    layer.register_forward_hook(print)
    assert private.has_forward_hooks([layer])


def test_functional_gradients_and_gathered_parameters_are_made_where_we_look():
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    assert list(inspect.signature(getattr(*private.FUNCTIONAL_GRADIENT)).parameters)[1::2] == ["argnums", "args"]
    assert "nn.Parameter(" in inspect.getsource(FSDPParam.init_unsharded_param)


def test_a_replacement_is_scripted_as_its_original_only_while_it_lives():
    def replacement():
        pass

    private.script_like(replacement, torch.autograd.grad)
    table, key = torch.jit._builtins._get_builtin_table(), id(replacement)
    assert table[key] == "aten::grad"
    del replacement
    assert key not in table


def test_the_names_of_data_parallels_node_and_of_a_loader_worker():
    from torch.nn.parallel._functions import Broadcast
    from torch.utils.data._utils.worker import _worker_loop

    assert Broadcast._backward_cls.__name__ == private.BROADCAST_NODE
    assert f"= {private.LOADER_WORKER.__name__}(" in inspect.getsource(_worker_loop)


OLD = "torch 2.9.1 is too old to observe: gradwhy needs torch 2.10 or later"


@pytest.mark.parametrize(
    "change, line",
    [
        ("torch.__version__ = '2.9.1'", OLD),
        ("del torch._foreach_norm", f"torch {torch.__version__} cannot be observed, as it has no `_foreach_norm`"),
    ],
    ids=["too old", "a name is gone"],
)
def test_an_unsupported_torch_gets_one_line_from_the_command_and_trains_on(tmp_path, change, line):
    write(tmp_path, "for _ in range(12): step(fault=True)\nprint('trained')")
    (tmp_path / "start.py").write_text(
        "import runpy, wrapt.importer as hooks\n"
        f"hooks._post_import_hooks['torch'].insert(0, lambda torch: exec({change!r}))\n"
        "runpy.run_path('train.py')"
    )
    result = gradwhy(tmp_path, "run", "--json", "report.json", "start.py")
    assert (result.returncode, result.stdout, " ".join(result.stderr.split()).count(line)) == (0, "trained\n", 1)
    assert (report(tmp_path)["verdict"], report(tmp_path)["notes"]) == ("no-training-seen", [line])


def test_an_old_torch_gets_the_same_line_in_a_program(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    weight = torch.ones(1, requires_grad=True)
    with watch() as run, explain() as why:
        weight.sum().backward()
    assert (weight.grad.item(), run.report.verdict, why.notes) == (1, "no-training-seen", [OLD])
    assert OLD in str(run.report)
    with pytest.raises(AssertionError, match="too old"):
        assert_learns(weight.sum().backward)
