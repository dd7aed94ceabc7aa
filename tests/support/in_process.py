"""Training inside the test's own process, and what watching leaves behind in it."""

import sys
from operator import attrgetter
from types import FunctionType

import torch
from jobs import OUR_FOLDER

from gradwhy.observe.torch import swaps


class Training:
    """A model and its loop. Attention is there because its fast path shows whether our mode is hidden."""

    def __init__(self, fault=False):
        torch.manual_seed(0)
        self.fault = fault
        self.encoder = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval().requires_grad_(False)
        self.net = torch.nn.Linear(4, 1)
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.01, momentum=0.9)
        self.data = torch.randn(8, 3, 4)

    def run(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            out = self.net(self.encoder(self.data))
            (out.sign() if self.fault else out).sub(3).square().mean().backward()
            self.optimizer.step()
        return [parameter.tolist() for parameter in self.net.parameters()]


def alarms_of(run):
    return [finding.code for finding in run.report.findings if finding.level != "note"]


def traces_in_torch():
    """Attributes of torch's modules and classes that lead to our code, optimizer hooks, and function modes."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    classes = {item for module in modules for item in vars(module).values() if issubclass(type(item), type)}
    found = [
        f"{owner.__name__}.{name}"
        for owner in [*modules, *classes]
        for name, item in vars(owner).items()
        if (function := FUNCTION_IN.get(type(item))) and is_ours(function(item))
    ]
    optimizer = sys.modules["torch.optim.optimizer"]
    hooks = [*optimizer._global_optimizer_pre_hooks.values(), *optimizer._global_optimizer_post_hooks.values()]
    if torch.utils.swap_tensors.__code__.co_filename == swaps.__file__:  # it stays on purpose, but none over it may
        found.remove("torch.utils.swap_tensors")
    return [*found, *filter(is_ours, hooks), *torch.overrides._get_current_function_mode_stack()]


FUNCTION_IN = {FunctionType: lambda item: item, staticmethod: attrgetter("__func__"), property: attrgetter("fget")}


def is_ours(function):
    return type(function) is FunctionType and function.__code__.co_filename.startswith(OUR_FOLDER)
