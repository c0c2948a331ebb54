"""Trying a rule on many variations of a few small graphs."""

import contextlib
import functools
import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

import onnx
import passwright
from passwright.frontend.interface import frontend_of
from passwright.onnx.frontend.harness import OnnxHarness
from passwright.onnx.graph.copying import copy_model
from passwright.passes.instrument import Instrument, Step, StopRun
from passwright.passes.rules import Rule
from passwright.testing.mutations import SPECIAL_FLOATS, mutate
from passwright.testing.random_graphs import graph_around
from passwright.testing.text_models import parse_model
from passwright.verification.executable import Values
from passwright.verification.tolerance import is_float
from passwright.verification.verifier import Verifier

_MOST_REWRITES = 8
_SECONDS = 5
"""onnxruntime loops for ever on some invalid nodes of its own domain."""
_LARGE_FOR_FLOAT16 = 300
"""Its square overflows."""


def fuzz(
    rule: Rule, examples: str | ir.Model | Iterable[str | ir.Model] = (), *, rounds: int = 200, seed: int = 0
) -> int:
    """Apply a rule to mutations of the examples, compare each result on onnxruntime, and count the right rewrites.

    The mutations change shapes, ranks, broadcasts, dtypes, opsets, attributes and constants, and add second
    users; inputs are also empty, large, NaN or infinite. Without examples, small graphs are drawn around the
    rule's ops. Raises an AssertionError that shows a graph on which the rule is wrong, or if it never fired.
    """
    rng = random.Random(seed)
    given = [examples] if isinstance(examples, str | ir.Model) else list(examples)
    models = [parse_model(each) if isinstance(each, str) else each for each in given]
    fired = 0
    for number in range(rounds):
        start = models[number % len(models)] if models else graph_around(rng.choice(rule.roots or ("Add",)), rng)
        model = copy_model(start)
        for _ in range(rng.randint(1, 3) if number >= len(models) else 0):
            with contextlib.suppress(passwright.InputError):
                model = mutate(model, rng)
        if (outcome := _try(rule, model, rng)) not in (True, False):
            text = onnx.printer.to_text(ir.to_proto(model))
            raise AssertionError(f"'{rule.name}' is wrong in round {number} of seed {seed}: {outcome}\n{text}")
        fired += outcome is True
    if not fired:
        raise AssertionError(f"'{rule.name}' never fired in {rounds} rounds; give an example on which it does")
    return fired


class _Few(Instrument):
    """Ends a run after a few rewrites. A rule that swaps operands, say, applies to its own result for ever."""

    def __init__(self) -> None:
        self._made = 0

    def after(self, step: Step, model: Any) -> None:
        self._made += 1
        if self._made == _MOST_REWRITES:
            raise StopRun


def _try(rule: Rule, model: ir.Model, rng: random.Random) -> bool | str:
    """Whether the rule fired on a valid model and was shown to be right, or what went wrong."""
    try:  # onnxruntime can abort on a model that breaks the standard, so it must never see one
        onnx.shape_inference.infer_shapes(ir.to_proto(model), check_type=True, strict_mode=True, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return False
    if _rewritten(rule, model) is None:
        return False
    special = [each for each in SPECIAL_FLOATS if abs(each) < _LARGE_FOR_FLOAT16 or not rule.spreads_nans]
    vary = functools.partial(_with_special_values, special, rng)
    generated = Verifier(OnnxHarness(model), timeout=_SECONDS, thorough=True, vary=vary)
    if not generated.samples:
        return False
    if rule.needs_elements:
        generated.baseline.drop_empty_inputs()
    # As `optimize` does, rewrite once it is known which dimensions of one name may differ.
    result = _rewritten(rule, generated.copy_of_original(frontend_of(model)))
    if not isinstance(result, ir.Model):
        return result or False
    unequal = generated.baseline.unequal_dimensions
    for value in result.graph.inputs:  # onnxruntime reuses a buffer for any value whose dimensions have the same names
        if value.shape is not None:
            value.shape = ir.Shape([None if str(dim) in unequal else dim for dim in value.shape])
    verdict = generated.judge(result)
    if verdict.outcome == "different":
        return f"{verdict.reason}, on the inputs {generated.samples[verdict.feed_number].feed}"
    return bool(verdict)


def _rewritten(rule: Rule, model: ir.Model) -> ir.Model | str | None:
    """The new model, or how the rule crashed, or None if it did not fire."""
    try:
        result = passwright.Pipeline([rule])(model, instruments=[_Few()])
    except passwright.PassError as error:
        return str(error)
    return result.model if result.changed else None


def _with_special_values(special: Sequence[float], rng: random.Random, feed: Values) -> Values:
    changed = {name: array.copy() for name, array in feed.items()}
    for array in changed.values():
        if array.size and is_float(array.dtype):
            array.flat[rng.randrange(array.size)] = rng.choice([*special, _LARGE_FOR_FLOAT16])
        elif array.size and array.dtype == np.bool_:
            array.flat[rng.randrange(array.size)] ^= True
    return changed
