"""Each checker as its documentation sets it up. It yields what to call after every step."""

import contextlib
import tempfile

import torch


@contextlib.contextmanager
def torcheck(model, optimizer):
    import torcheck

    torcheck.register(optimizer)
    torcheck.add_module_changing_check(model, module_name="model")
    yield None


@contextlib.contextmanager
def torchlens(model, optimizer):
    from torchlens.checks import ChecksSession

    session = ChecksSession(model, optimizer)
    session.register_change_check()
    session.register_nonfinite_gradient_check()
    with session:
        yield None


@contextlib.contextmanager
def detect_anomaly(model, optimizer):
    with torch.autograd.detect_anomaly():
        yield None


@contextlib.contextmanager
def tensorboard(model, optimizer):
    from torch.utils.tensorboard import SummaryWriter

    def log(step):
        for name, parameter in model.named_parameters():
            writer.add_histogram(name, parameter, step)
            writer.add_histogram(f"{name}.grad", parameter.grad, step)

    with tempfile.TemporaryDirectory() as folder, SummaryWriter(folder) as writer:
        yield log


# What each imports, so that this is done before the clock starts.
MODULES = {
    "torcheck": "torcheck",
    "torchlens": "torchlens.checks",
    "detect_anomaly": "torch",
    "tensorboard": "torch.utils.tensorboard",
}
