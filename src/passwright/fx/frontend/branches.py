"""Making a program take each branch of each `cond`, whichever the inputs would choose."""

import itertools
from collections.abc import Mapping

from torch.fx import Node

from passwright.fx.graph.bodies import Body, all_bodies, higher_order_name
from passwright.fx.graph.program import Program

_MOST_BRANCHES = 16

Choices = Mapping[str, bool]
"""By the path of its first branch, which way a `cond` goes."""


def branches_of(program: Program) -> dict[str, Choices]:
    """By the name of each branch, the choices that lead there. A loop that is entered by force might never end."""
    bodies = list(all_bodies(program))
    if any(higher_order_name(body.call) == "while_loop" for body in bodies):
        return {}
    branches = (body for body in bodies if higher_order_name(body.call) == "cond")
    return {body.prefix[:-1]: _leading_to(body) for body in itertools.islice(branches, _MOST_BRANCHES)}


def unforced_branches(program: Program, forced: Mapping[str, Choices]) -> list[Body]:
    branches = (body for body in all_bodies(program) if higher_order_name(body.call) == "cond")
    return [body for body in branches if body.prefix[:-1] not in forced]


def taking(choices: Choices, program: Program) -> Program | None:
    """A copy that makes these choices. None if it lacks one of the `cond` nodes."""
    twin, left = program.sharing_weights(), dict(choices)
    for body in list(all_bodies(twin)):
        if higher_order_name(body.call) == "cond" and (key := _key(body)) in left:
            body.call.update_arg(0, left.pop(key))
            body.outer.module.recompile()
    return None if left else twin


def _leading_to(body: Program) -> Choices:
    if not isinstance(body, Body):
        return {}
    own = {_key(body): body.prefix[:-1] == _key(body)} if higher_order_name(body.call) == "cond" else {}
    return {**_leading_to(body.outer), **own}


def _key(body: Body) -> str:
    first = body.call.args[1]
    assert isinstance(first, Node)
    return f"{body.outer.prefix}{first.target}"
