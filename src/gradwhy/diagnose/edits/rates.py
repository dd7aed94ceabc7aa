"""Edits for a learning rate that is too high, too low or zero."""

import ast
import math
from decimal import Decimal

from gradwhy.diagnose.edits.fault import Edit, Edits, Fault, edit, quoted
from gradwhy.editing import expressions, tree, values
from gradwhy.editing.files import file_of, text
from gradwhy.text.syntax import name_of

LOWER = (0.1, 0.01, 0.001)
HIGHER = (100.0, 1e4, 1e6)
FROM_ZERO = (1e-3, 1e-2, 1e-4)
_NAMES = ("lr", "learning_rate")


def _written(rate: float, like: str = "") -> str:
    """In the notation of the number that it replaces."""
    exact = Decimal(f"{rate:.3g}")
    is_plain = 0.01 <= rate < 1000 or ("e" not in like.lower() and 1e-4 <= rate < 1000 and like != "")
    return f"{exact:f}" if is_plain else f"{exact.normalize():e}".replace("e+", "e")


def _settings(fault: Fault, node: ast.AST) -> list[ast.expr]:
    """The expressions that the optimizer and its groups, or an update by hand, are given for their rates."""
    if not fault.evidence.optimizers:
        products = [each for each in tree.find(tree.statement(node), ast.BinOp) if "grad" in text(each.right)]
        return [products[-1].left] if products else list(filter(None, [tree.argument(node, "alpha")]))
    given = [tree.argument(node, "params", 0), *(each.value for each in tree.find(node, ast.keyword) if not each.arg)]
    tables = [table for each in given for origin in values.origins(each) for table in tree.find(origin, ast.Dict)]
    pairs = [pair for table in tables for pair in zip(table.keys, table.values, strict=True)]
    found = [tree.argument(node, "lr", 1), *(value for key, value in pairs if getattr(key, "value", None) == "lr")]
    return list(filter(None, found)) or list(filter(None, [_library_setting(node)]))


def _library_setting(node: ast.AST) -> ast.expr | None:
    """As in `TrainingArguments(learning_rate=...)`."""
    found = [each.value for each in tree.find(file_of(node).tree, ast.keyword) if each.arg in (*_NAMES, "lr_max")]
    return found[0] if len(found) == 1 else None


def _scaled(fault: Fault, settings: list[ast.expr], factor: float) -> Edit | None:
    """A number is only edited if it is one that the run had, and so was not replaced by a flag or a file."""
    old, passed = _rate(fault), {word.partition("=")[0] for word in fault.arguments}
    flags = (values.flag(origin) for setting in settings for origin in values.origins(setting))
    if old and (given := [name for added in flags if added for name in values.spellings(added) if name in passed]):
        return edit(f"pass `{given[0]} {_written(old * factor)}`")
    literals = {each: values.number(each) or 0.0 for each in filter(None, map(values.literal, settings))}
    if literals and (old is None or math.isclose(max(literals.values()), old, rel_tol=1e-6)):
        new = {each: _written(rate * factor, text(each)) for each, rate in literals.items()}
        splices = (expressions.replace(each, code) for each, code in new.items())
        return edit(f"set the rate to {' and '.join(new.values())}", *splices)
    source = quoted(settings[0], "the rate") if settings else "the rate"
    return edit(f"where {source} gets its value, write {_written(old * factor)} for {_written(old)}") if old else None


def _rate(fault: Fault) -> float | None:
    """Before any schedule."""
    optimizer, trial = fault.optimizer, fault.evidence.trial
    peak = max((group.peak_rate for group in optimizer.groups), default=None) if optimizer else None
    return trial.built_rates.get(optimizer.order, peak) if trial and optimizer else peak


def scale_rate(fault: Fault, node: ast.AST) -> Edits:
    """By the factor that a trial has shown, or else step by step."""
    finding, optimizer = fault.finding, fault.optimizer
    updates = {p.updated_at for p in fault.context.parameters}
    if finding.site not in (optimizer and optimizer.built, *updates):
        return
    for factor in [finding.factor] if finding.factor else HIGHER if finding.code == "update-lost" else LOWER:
        found = _scaled(fault, _settings(fault, node), factor)
        if found and (found.splices or finding.factor or factor == LOWER[0]):
            yield found


def schedule_returns_a_factor(fault: Fault, node: ast.AST) -> Edits:
    """A `LambdaLR` multiplies the optimizer's rate by what its function returns."""
    given = tree.argument(node, "lr_lambda", 1) if name_of(node) == "LambdaLR" else None
    named = [each for each in tree.find(file_of(node).tree, ast.FunctionDef) if each.name == name_of(given)]
    function, rate = named[0] if named else tree.value_of(given) or given, _rate(fault)
    factors = [
        (product, side, other)
        for product in (tree.find(function, ast.BinOp) if function else ())
        for side, other in ((product.left, product.right), (product.right, product.left))
        if isinstance(product.op, ast.Mult) and rate in map(values.number, values.origins(side))
    ]
    if factors:
        splices = expressions.nested({product: expressions.replace(product, other) for product, _, other in factors})
        yield edit(f"return the factor alone, without `{text(factors[0][1])}`", *splices)


def rate_above_zero(fault: Fault, node: ast.AST) -> Edits:
    """A rate that the script names elsewhere comes first."""
    settings = _settings(fault, node)
    zero = next((each for each in map(values.literal, settings) if values.number(each) == 0), None)
    if zero is None or fault.finding.site != (fault.optimizer and fault.optimizer.built):
        return
    root, own = file_of(zero).tree, {}
    flags = {name for added in tree.calls(root, "add_argument") for name in values.attributes(added)}
    fields = {name_of(each.target) for each in tree.find(root, ast.AnnAssign)}
    for name in _NAMES:
        if name in flags | fields and "args" in tree.reads(tree.scope(zero)):
            own[name] = f"args.{name}"
        elif found := fault.name_near(zero, name):
            own[name] = found
    for code in [*(own.values() if zero in settings else ()), *map(_written, FROM_ZERO)]:
        yield edit(f"set the rate to {code if code[0].isdigit() else f'`{code}`'}", expressions.replace(zero, code))
