"""Finding the condition at which a rule gave up, by running it again under a tracer."""

import ast
import inspect
import linecache
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from passwright.passes.errors import Unknown


def failed_condition(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Call a rule's function, and quote the last condition that it tested."""
    code, lines = inspect.unwrap(function).__code__, list[int]()
    file = Path(code.co_filename).name

    def trace(frame: FrameType, event: str, _: object) -> Any:
        if frame.f_code is code and event == "line":
            lines.append(frame.f_lineno)
        return trace if frame.f_code is code else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        if function(*args, **kwargs) is not None:
            return "its replacement lacks a value that is in use, or reads one that it replaces"
    except Unknown as unknown:
        return str(unknown) or f"line {lines[-1]} of {file} needs what is not known before run time"
    finally:
        sys.settrace(previous)
    source = ast.parse("".join(linecache.getlines(code.co_filename)))
    tests = [each.test for each in ast.walk(source) if isinstance(each, ast.If | ast.IfExp)]
    tested = (test for line in reversed(lines) for test in tests if test.lineno <= line <= (test.end_lineno or 0))
    if (test := next(tested, None)) is None:
        return "it returned None"
    return f"it stopped at the condition `{ast.unparse(test)}` ({file}, line {test.lineno})"
