"""What gradwhy knows about MXNet's ops by name."""

import ctypes
import functools
import re
from collections.abc import Mapping
from typing import Any

from mxnet import base

from gradwhy.observe.trace import vocabulary
from gradwhy.observe.trace.dataflow import Gap
from gradwhy.observe.trace.vocabulary import names

SHAPE_ONLY = names("zeros_like ones_like full_like shape_array size_array uniform_like normal_like arange_like")
FIRST_ONLY = names("reshape_like like slice_like")
DISCRETE = names(
    """argmax argmin argsort argmax_channel eq ne gt ge lt le logical_and logical_or logical_xor logical_not sample
    one_hot"""
)
HAZARDS = names("log log2 log10 log1p sqrt rsqrt div pow exp reciprocal acos asin atanh")
STEEP = names("sqrt pow acos asin norm")  # their slope can be infinite where their value is finite
STATEFUL = names("lstm custom foreach while_loop cond")
BIAS_SLOT = 2  # of every layer that has one

_AFFIXES = re.compile(r"^_?(?:np[ix]?_|contrib_|random_|broadcast_|elemwise_)?|_scalar$")
_SYNONYMS = {
    alias: name
    for name, aliases in {
        "add": "plus add_n elementwisesum",
        "sub": "minus rminus subtract rsubtract",
        "mul": "multiply",
        "div": "rdiv true_divide rtrue_divide",
        "pow": "power rpower",
        "neg": "negative",
        "cat": "concat concatenate",
        "clamp": "clip",
        "max": "maximum",
        "min": "minimum",
        "eq": "equal",
        "ne": "not_equal",
        "gt": "greater",
        "ge": "greater_equal",
        "lt": "lesser less",
        "le": "lesser_equal less_equal",
        "round": "rint around",
        "acos": "arccos",
        "asin": "arcsin",
        "atanh": "arctanh",
        "linear": "fullyconnected fully_connected",
        "conv2d": "convolution",
        "conv_transpose2d": "deconvolution",
        "matmul": "dot batch_dot linalg_gemm2 tensordot",
        "lstm": "rnn",
        "batch_norm": "batchnorm",
        "layer_norm": "layernorm instancenorm groupnorm",
        "unsqueeze": "expand_dims",
        "clone": "copy copyto identity make_loss makeloss",
        "to": "cast",
        "fill": "set_value full",
        "zero": "zeros",
        "setitem": "slice_assign scatter_set_nd crop_assign",
        "sample": "multinomial sample_multinomial sample_normal sample_uniform",
        "BlockGrad": "blockgrad stop_gradient",
    }.items()
    for alias in aliases.split()
}


@functools.cache
def operator_at(handle: int) -> str:
    name = ctypes.c_char_p()
    base.check_call(base._LIB.MXSymbolGetAtomicSymbolName(ctypes.c_void_p(handle), ctypes.byref(name)))
    return (name.value or b"op").decode()


def plain_name(operator: str, attributes: Mapping[str, object]) -> str:
    """In the words of `trace.vocabulary`."""
    name = _AFFIXES.sub("", str(attributes.get("act_type") or operator).lower())
    name = _SYNONYMS.get(name, name)
    if name == "to" and "int" in str(attributes.get("dtype")):
        return "int"
    if name == "sample" and str(attributes.get("get_prob")) in ("True", "1"):
        return "log_prob"
    if name == "topk" and attributes.get("ret_typ") not in ("value", "both"):
        return "argsort"
    return name


def exponent_of(operator: str, attributes: Mapping[str, Any]) -> float | None:
    return float(attributes["scalar"]) if operator.endswith("_power_scalar") else None


def gap_of(name: str) -> Gap | None:
    """MXNet records these ops, and sends exact zeros back through them."""
    if name == "BlockGrad":
        return Gap("cut", name)
    if name in DISCRETE or name == "int":
        return Gap("discrete", name)
    return Gap("zero", name) if name in vocabulary.FLAT else None
