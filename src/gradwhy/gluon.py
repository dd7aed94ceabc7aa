"""For models written in MXNet Gluon. Importing this module imports no framework."""

from typing import Any

from gradwhy.errors import InputError

__all__ = ["weight"]


def weight(F: Any, parameter: Any) -> Any:
    """A child's parameter inside `hybrid_forward`, with its gradient, before and after `hybridize()`.

    It is the array on the input's context if `F` is `mx.nd`, and the graph's variable if `F` is `mx.sym`.
    """
    import mxnet

    if F is not mxnet.nd and F is not mxnet.sym:
        given = getattr(F, "__name__", type(F).__name__)
        raise InputError(f"weight(F, parameter): F must be the `F` that hybrid_forward was given, not {given}")
    if not isinstance(parameter, mxnet.gluon.Parameter):
        given = type(parameter).__name__
        raise InputError(f"weight(F, parameter) needs a gluon.Parameter such as `self.dense.weight`, not {given}")
    if F is mxnet.sym:
        return parameter.var()
    try:
        return parameter.data()  # of several contexts it takes the current one, which Gluon has set to the input's
    except mxnet.gluon.parameter.DeferredInitializationError:
        raise InputError(
            f"weight: {parameter.name} has no values until its block has run; "
            "call that block first, or give it `in_units` or `in_channels`"
        ) from None
    except RuntimeError as error:  # never initialised, not on this context, or sparse
        raise InputError(f"weight: {str(error).partition('. Note that')[0]}") from None
