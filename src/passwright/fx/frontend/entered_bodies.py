"""Finding the branches and the bodies of loops that a program's inputs never enter."""

import contextlib
from collections.abc import Iterable
from typing import Any

from passwright.fx.analysis.effects import Effects
from passwright.fx.frontend.branches import Choices, taking
from passwright.fx.frontend.interpreter import interpret, isolated
from passwright.fx.graph.bodies import Body, all_bodies, higher_order_name, is_control_flow
from passwright.fx.graph.program import Program


def unentered_bodies(program: Program, calls: Iterable[list[Any]], forced: Iterable[Choices]) -> list[str]:
    """Describe the bodies that no call enters, whether by itself or with the `forced` choices of branches."""
    left = {body.prefix: _described(body) for body in all_bodies(program) if is_control_flow(body.call)}
    if not left:
        return []
    twins = [twin for choices in forced if (twin := taking(choices, program)) is not None]
    for arguments in calls:
        for each in (program, *twins):
            for prefix in _entered(isolated(Effects(each)), arguments):
                left.pop(prefix, None)
            if not left:
                return []
    return list(left.values())


def _entered(program: Program, arguments: list[Any]) -> set[str]:
    """Run a program, and return the prefixes of the bodies that ran. A call that fails tests none."""
    entered: set[str] = set()
    with contextlib.ExitStack() as hooks:
        for body in all_bodies(program):
            hooks.enter_context(body.module.register_forward_pre_hook(lambda *_, at=body.prefix: entered.add(at)))
        try:
            interpret(program, arguments, lambda _, value: value)
        except Exception:
            return set()
    return entered


def _described(body: Body) -> str:
    kind = higher_order_name(body.call).removesuffix("_impl")
    return f"{'a branch' if kind == 'cond' else 'the body'} of the {kind} '{body.call.name}'"
