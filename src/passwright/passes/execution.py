"""Running one pass as a step, and holding it to what it declares."""

import contextlib
from collections.abc import Iterator
from typing import Any

from passwright.base.progress import report_progress
from passwright.passes.base import Pass, read_outcome
from passwright.passes.context import Context
from passwright.passes.errors import PassError, UnstableError
from passwright.passes.instrument import Step


def run_pass(pass_: Pass, model: Any, context: Context) -> Any:
    step = Step(pass_.name, context.path, atomic=pass_.is_atomic, owner=pass_)
    if not context.allows(step):
        return model
    report_progress(f"running {step.name}")
    with _reported(step, "could not start", context):
        context.begin(step, model)
        if pass_.requires(model) is False:
            raise ValueError("the model is not what it requires")
    with _reported(step, "failed", context):
        model, step.changed = _execute(pass_, model, context)
    with _reported(step, "failed a check of its result", context):
        if pass_.ensures(model) is False:
            raise ValueError("the model is not what it ensures")
        context.end(step, model)
    context.finished.append(step.name)
    return model


def _execute(pass_: Pass, given: Any, context: Context) -> tuple[Any, bool]:
    dialect = context.dialect
    # A pass may keep quiet about changes, and only a fingerprint taken beforehand can then tell.
    reports_changes = not pass_.is_atomic or pass_.run.__annotations__.get("return") in (bool, "bool")
    before = None if reports_changes else dialect.fingerprint(given)
    model, changed = read_outcome(pass_.run_with(given, context), given)
    if not dialect.is_model(model):
        raise TypeError(f"it returned a {type(model).__name__}, not a model, a bool or None")
    if pass_.in_place and model is not given:
        raise TypeError("it says that it works in place, but returned another model")
    if pass_.in_place is False and model is given and changed:
        raise TypeError("it says that it does not work in place, but changed the model it was given")
    model = dialect.refresh(model)
    return model, dialect.fingerprint(model) != before if changed is None else bool(changed)


@contextlib.contextmanager
def _reported(step: Step, problem: str, context: Context) -> Iterator[None]:
    try:
        yield
    except (PassError, UnstableError):
        raise
    except Exception as error:
        raise context.failure(step.name, problem, error) from error
