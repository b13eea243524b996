"""A step that a session runs again and again, as a plain function: compiled, if that was asked for and can be done."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from common.base.console import warn
from common.base.tf_compat import tf
from common.portable.api.compiling.stock import NotCompilable, direct_call
from common.portable.api.run_plan import RunPlan
from common.portable.api.state import graph_state
from common.portable.engine.threads import thread_count


def prepared_step(session: tf.Session, fetches: Sequence[Any], plan: RunPlan) -> Callable[[], list[Any]]:
    if session._closed:
        raise RuntimeError("Attempted to use a closed Session.")
    known, key = vars(session).setdefault("mxzoo_steps", {}), tuple(map(id, fetches))  # the graph keeps them alive
    if key not in known:
        run = _compiled(session, fetches, plan) or _by_tensorflow(session, fetches, plan)
        are_tensors = [isinstance(fetch, tf.Tensor) for fetch in fetches]

        def step() -> list[Any]:
            values = iter(run())
            return [next(values) if is_tensor else None for is_tensor in are_tensors]

        known[key] = step
    return known[key]  # type: ignore[no-any-return]


def _by_tensorflow(session: tf.Session, fetches: Sequence[Any], plan: RunPlan) -> Callable[[], list[Any]]:
    names = [fetch.name for fetch in fetches if isinstance(fetch, tf.Tensor)]
    targets = [op.name for op in (*fetches, *plan.openers) if isinstance(op, tf.Operation)]
    return direct_call(session, in_caller=False, fetch=names, target=targets)


def _compiled(session: tf.Session, fetches: Sequence[Any], plan: RunPlan) -> Callable[[], list[Any]] | None:
    state = graph_state(session.graph)
    if state.compiling is None or plan.channel is not state.training:
        return None
    from common.portable.api.compiling.lowering import compile_step
    from common.portable.compiler.program import Program

    program = Program(state.compiling.rows, thread_count(), state.compiling.halved)
    try:
        return compile_step(session, fetches, program, plan.collectives)
    except NotCompilable as reason:
        warn(f"the step is not compiled, so it runs more slowly and in float32: {reason}")
        return None
