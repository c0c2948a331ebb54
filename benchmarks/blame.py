"""Plant one wrong rewrite among the default pipeline's right ones in a real ONNX model, and see what is blamed.

usage: blame.py FAULTS SEED MODEL.onnx [MODEL.onnx ...]
Every fault that is planted counts. None is planted where it provably changes nothing, as a dropped bias of zeros.
Verification gets no inputs, and generates its own.
"""

import math
import random
import statistics
import sys
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np

import passwright as pw
from passwright.onnx.frontend.reference_run import ReferenceRun
from passwright.onnx.rewriting.patterns import rule


def weight_edited_in_place(node, op):
    weight = node.inputs[1]
    if not op.array(weight).any():
        return None
    weight.const_value = op.constant(op.array(weight) * np.float32(1.1)).const_value
    return op.copy(node, *node.inputs)


def wrong_beyond_one_batch(node, op):
    return op.Expand(op.Slice(op.copy(node, *node.inputs), [0], [1], [0]), op.Shape(node.inputs[0]))


def dropped_epsilon(node, op):
    tiny = op.array(node.inputs[1]).size == 1 and 0 < op.array(node.inputs[1]).item() < 1e-4
    return node.inputs[0] if tiny else None


def dropped_bias(node, op):
    data, bias = node.inputs[:: -1 if op.is_constant(node.inputs[0]) else 1]
    return None if op.is_constant(bias) and not op.array(bias).any() else data


def lost_broadcast(node, op):
    spread = node.inputs[1]
    if all(size == 1 for size in op.dims(spread)) or (op.is_constant(spread) and np.ptp(op.array(spread)) == 0):
        return None
    return op.copy(node, node.inputs[0], op.ReduceMax(spread, keepdims=0))


def wrong_axis(node, op):
    rank = len(op.dims(node.inputs[0]))
    return None if node.attributes.get_int("axis", -1) % rank == 2 else op.copy(node, *node.inputs, axis=2)


def wrong_at_zero(node, op):
    return op.Where(op.Equal(node.inputs[0], 0), 1, op.copy(node, *node.inputs))


def unshifted_softmax(node, op):
    powers = op.Exp(node.inputs[0])
    return op.Div(powers, op.ReduceSum(powers, axes=[node.attributes.get_int("axis", -1)]))


ON_SOME_DATA = {
    "saturates at 50": (("Conv", "MatMul", "Relu"), lambda n, op: op.Min(op.copy(n, *n.inputs), 50)),
    "wrong at zero": (("Erf", "Relu", "Sigmoid", "Tanh"), wrong_at_zero),
    "flushes small values": (("Relu", "LeakyRelu"), lambda n, op: op.ThresholdedRelu(n.inputs[0], alpha=0.01)),
    "overflows on large values": (("Softmax",), unshifted_softmax),
}
FAULTS = ON_SOME_DATA | {
    "swapped operands": (("Sub", "Div"), lambda n, op: op.copy(n, *n.inputs[::-1])),
    "wrong axis": (("Softmax",), wrong_axis),
    "dropped epsilon": (("Add",), dropped_epsilon),
    "lost broadcast": (("Add", "Mul"), lost_broadcast),
    "weight edited in place": (("Conv", "Gemm", "MatMul"), weight_edited_in_place),
    "another batch size": (("Erf", "Relu", "Sigmoid", "Softmax"), wrong_beyond_one_batch),
    "wrong activation": (("Erf", "Relu", "Sigmoid"), lambda n, op: op.Tanh(n.inputs[0])),
    "sum for mean": (("ReduceMean",), lambda n, op: op.Mul(op.copy(n, *n.inputs), op.dims(n.inputs[0])[-1])),
    "dropped bias": (("Add",), dropped_bias),
    "wrong constant": (("Pow",), lambda n, op: op.copy(n, n.inputs[0], 4.0)),
    "lost precision": (("MatMul",), lambda n, op: op.Div(op.Round(op.Mul(op.copy(n, *n.inputs), 4)), 4)),
    "invalid dtype": (("Mul",), lambda n, op: op.Cast(op.copy(n, *n.inputs), to=11)),
}


def planted(kind, victim):
    roots, wrong = FAULTS[kind]

    def fault(node, op):
        if node.name != victim or node.metadata_props.get("planted"):
            return None
        replacement = wrong(node, op)
        for new in op.built:
            new.metadata_props["planted"] = "yes"  # one of them takes the victim's name
        return replacement

    return pw.Pipeline.parse("default").add(rule(*roots)(fault), after="drop_dropout")


def timed(work):
    start = time.perf_counter()
    try:
        return work(), time.perf_counter() - start
    except pw.MismatchError as error:
        return error, time.perf_counter() - start


def main(wanted, seed, paths):
    rng, clean, models = random.Random(seed), {}, {path: pw.load(path) for path in paths}
    for path, model in models.items():
        result, clean[path] = min((timed(lambda m=model: pw.optimize(m)) for _ in range(2)), key=lambda run: run[1])
        print(f"{path.stem}: {len(result.trace)} steps, {result.verification}", flush=True)
    outcomes, kinds, extra_runs, costs = Counter(), Counter(), [], {path: [] for path in paths}
    while outcomes.total() < wanted:
        path, kind = rng.choice(paths), rng.choice(list(FAULTS))
        sites = [node.name for node in models[path].graph if node.op_type in FAULTS[kind][0]]
        if not sites:
            continue
        victim = rng.choice(sites)
        pipeline = planted(kind, victim)
        try:
            faulty = pipeline(models[path])
        except pw.PassError:
            continue  # this kind of fault does not fit this node
        if all(step.name != "fault" for step in faulty.trace):
            continue
        with mock.patch.object(ReferenceRun, "__init__", autospec=True, side_effect=ReferenceRun.__init__) as loads:
            found, seconds = timed(lambda m=models[path], p=pipeline: pw.optimize(m, passes=p, on_mismatch="skip"))
        runs = sum(len(call.args[1].graph) > len(faulty.model.graph) / 2 for call in loads.call_args_list)
        blamed = [(each.step, each.node) for each in getattr(found, "skipped", None) or getattr(found, "culprits", ())]
        outcome = (
            "exact"
            if blamed == [("fault", victim)]
            else "wrong"
            if blamed or isinstance(found, Exception)
            else "missed"
        )
        outcomes[outcome] += 1
        kinds[kind] += 1
        if outcome == "exact":
            extra_runs.append(runs - math.log2(len(faulty.trace)))
            costs[path].append(seconds / clean[path])
        else:
            print(f"{outcome}: {kind} at {victim} in {path.stem}; blamed {blamed}", flush=True)
    detected = outcomes["exact"] + outcomes["wrong"]
    print(f"{detected} of {outcomes.total()} detected, and {outcomes['exact']} of those traced exactly")
    print(f"{sum(kinds[kind] for kind in ON_SOME_DATA)} showed on some data only; the kinds: {dict(kinds)}")
    print(f"model runs: log2(steps) + {statistics.median(extra_runs):.1f} (median), + {max(extra_runs):.1f} at most")
    for path, ratios in costs.items():
        if ratios:
            print(f"{path.stem}: {statistics.median(ratios):.1f} times a clean run (median), {max(ratios):.1f} at most")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), [Path(path) for path in sys.argv[3:]])
