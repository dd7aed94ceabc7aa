"""The edits that `gradwhy fix` tries. Each is a guess from a finding and the syntax tree, until a trial proves it."""

import ast
import contextlib
from collections.abc import Callable, Iterator

from gradwhy import errors
from gradwhy.diagnose.edits import (
    cuts,
    dependence,
    gradient,
    graph,
    handling,
    loops,
    loss,
    modes,
    optimizer,
    rates,
    schedules,
    update,
    used,
)
from gradwhy.diagnose.edits.fault import Edit, Edits, Fault
from gradwhy.editing.project import Project

# Each is given the node at the finding's line, and yields nothing if that is not of its kind. The likeliest come first.
Editor = Callable[[Fault, ast.AST], Edits]

_BLOCKED: tuple[Editor, ...] = (
    graph.switch_gradients_on,
    cuts.keep_graph,
    cuts.torch_for_math,
    cuts.through_numpy,
    cuts.remove_cut,
    cuts.call_the_model,
    graph.draw_with_gradient,
    graph.straight_through,
    graph.smooth_stand_in,
)
_ZERO: tuple[Editor, ...] = (
    rates.scale_rate,
    gradient.start_inside,
    *_BLOCKED,
    gradient.revive_relu,
    gradient.other_axis,
    gradient.random_start,
)
EDITORS: dict[str, tuple[Editor, ...]] = {
    "unused-parameter": (optimizer.right_network, used.keep_result, used.call_each_once),
    "unregistered-parameter": (used.register_container, used.register_tensor, used.build_in_constructor),
    "frozen": (used.real_freeze, used.thaw, loops.keep_generator),
    "freeze-ineffective": (used.real_freeze, cuts.live_parameters, used.skip_frozen),
    "graph-cut": _BLOCKED,
    "grad-disabled": _BLOCKED,
    "non-differentiable": _BLOCKED,
    "inert-loss-term": _BLOCKED,
    "aliased-snapshot": (graph.true_copy,),
    "backward-missing": (handling.add_backward,),
    "zero-gradient": _ZERO,
    "vanishing-gradient": (gradient.let_gradient_through,),
    "non-finite": (rates.scale_rate, gradient.safe_form),
    "grad-cleared": (handling.move_clearing,),
    "grad-accumulating": (handling.add_clearing,),
    "clipping-ineffective": (loops.keep_generator, handling.move_clipping),
    "not-in-optimizer": (
        optimizer.right_network,
        loops.keep_generator,
        optimizer.hold_all,
        optimizer.build_later,
        optimizer.hold_more,
    ),
    "stale-parameter": (optimizer.build_later,),
    "step-missing": (optimizer.add_step,),
    "step-skipped": (optimizer.build_scaler_once,),
    "zero-learning-rate": (rates.rate_above_zero, schedules.change_pace),
    "optimizer-recreated": (optimizer.build_once,),
    "update-lost": (update.update_in_place, update.fresh_casts, update.keep_float32, rates.scale_rate),
    "update-overwritten": (update.copy_the_other_way, loops.hoist),
    "replicas-diverged": (update.through_the_wrapper,),
    "loss-input-mismatch": (loss.take_off_the_end, loss.logarithms, loss.classes_second, gradient.other_axis),
    "unreachable-target": (loss.take_off_the_end,),
    "loss-broadcast": (loss.one_shape,),
    "loss-rising": (loss.flip_sign,),
    "not-improving": (rates.scale_rate,),
    "no-nonlinearity": (loss.add_activations, used.keep_result),
    "weights-not-loaded": (modes.fit_the_keys, modes.initialise_first),
    "training-in-eval-mode": (modes.back_to_training,),
    "evaluating-in-train-mode": (modes.follow_the_mode, modes.evaluate_in_eval_mode),
    "schedule-misused": (schedules.follow_the_optimizer, schedules.step_the_scheduler, schedules.change_pace),
    "repeated-data": (modes.seed_once, modes.go_through_loader, modes.set_epoch),
    "rate-too-high": (rates.scale_rate,),
    "rate-too-low": (rates.scale_rate, rates.schedule_returns_a_factor),
    "batch-mixing": (dependence.move_the_axes, gradient.other_axis, dependence.batch_first),
    "target-leak": (dependence.hide_the_future,),
    "input-ignored": (dependence.use_the_input,),
}


def candidates(fault: Fault) -> Iterator[tuple[Edit, Project]]:
    """With the files as each leaves them. If two lines may be the cause, those for the finding's own come first."""
    finding, seen = fault.finding, [fault.project.sources]
    rivals = [b.rival for p in fault.parameters for b in p.blockers if b.site == finding.site]
    rivals += [term.blocker.rival for term in fault.evidence.inert_terms or () if term.blocker.site == finding.site]
    editors = EDITORS.get(finding.code, ())
    editors = editors if fault.evidence.framework == "torch" else tuple({rates.scale_rate} & set(editors))
    for node in filter(None, map(fault.at, dict.fromkeys([finding.site, *rivals]))):
        for edit, project in (found for editor in editors for found in _applied(editor, fault, node)):
            if not edit.splices or project.sources not in seen:
                seen.append(project.sources)
                yield edit._replace(is_second_guess=node is not fault.at(finding.site)), project


def _applied(editor: Editor, fault: Fault, node: ast.AST) -> Iterator[tuple[Edit, Project]]:
    """Code of a shape that an editor did not foresee gets no edit from it, and must not cost the user the report."""
    with contextlib.suppress(*errors.UNFORESEEN):
        for edit in editor(fault, node):
            with contextlib.suppress(SyntaxError, ValueError):
                yield edit, fault.project.with_splices(edit.splices)
