"""The whole flow on programs as exporters write them: tensor ops, steered by arithmetic on dynamic sizes."""

import random

import numpy as np
import onnx_ir as ir
import pytest

import onnx
import passwright as pw
from passwright.testing import parse_model
from support import COREML_OPS, NNAPI_OPS, assert_same_results, normal, session

# A step reads the tensors {t} and {u} and the sizes {n} and {m}. It draws an axis {a} and small numbers {i} and {j}.
TENSOR_STEPS = """
    {y} = Add({t}, {u})
    {y} = Mul({t}, {u})
    {y} = Mul({t}, half)
    {y} = Sub({t}, half)
    {y} = Neg({t})
    {y} = Tanh({t})
    {y} = MatMul({t}, {u})
    {y} = Softmax<axis={a}>({t})
    {y} = Transpose({t})
    {y} = Transpose<perm=[0,2,1]>({t})
    {y} = Flatten<axis={a}>({t})
    {y} = Concat<axis={a}>({t}, {u})
    {y} = Unsqueeze({t}, {i})
    {y} = Squeeze({t}, {i})
    {y} = ReduceSum<keepdims=0>({t}, {i})
    {y} = ReduceMax({t}, {i})
    {y} = Gather<axis={a}>({t}, {i})
    {y} = Slice({t}, {i}, {n}, {j})
    {y} = Slice({t}, {n}, far, {j}, {i})
    {y}, {y}b = Split<axis={a}, num_outputs=2>({t})
    {y}s = Shape({u}) {y} = Expand({t}, {y}s)
    {y}s = Shape({u}) {y} = Reshape({t}, {y}s)
    {y}s = Concat<axis=0>({n}, minus1) {y} = Reshape({t}, {y}s)
    {y}s = Concat<axis=0>({n}, minus1, {m}) {y} = Reshape({t}, {y}s)
    {y}s = Concat<axis=0>({n}, plus1) {y} = Tile({t}, {y}s)
    {y}s = Concat<axis=0>({n}, {i}) {y} = Pad({t}, {y}s, "", {j})
    {y}s = Concat<axis=0>({n}, {m}) {y} = ConstantOfShape<value=float[1] {{1}}>({y}s)
    {y}c = Cast<to=1>({n}) {y} = Mul({t}, {y}c)
    {y}c = Greater({t}, half) {y} = Where({y}c, {u}, half)
    {y}e = Squeeze({n}) {y}r = Range(zero, {y}e, one) {y} = Cast<to=1>({y}r)
"""
SIZE_STEPS = """
    {y}s = Shape({t}) {y} = Gather({y}s, {i})
    {y}s = Size({t}) {y} = Unsqueeze({y}s, plus0)
    {y} = Add({n}, {i})
    {y} = Sub({n}, {m})
    {y} = Mul({n}, {m})
    {y} = Div({n}, plus2)
    {y} = Mod({n}, plus2)
    {y} = Min({n}, {m})
    {y}c = Equal({n}, {i}) {y} = Where({y}c, {m}, {n})
"""
STEPS = [("tensor", line) for line in TENSOR_STEPS.strip().splitlines()]
STEPS += [("size", line) for line in SIZE_STEPS.strip().splitlines()]
NUMBERS = {"minus2": -2, "minus1": -1, "plus0": 0, "plus1": 1, "plus2": 2}
CONSTANTS = ", ".join(f"int64[1] {name} = {{{number}}}" for name, number in {**NUMBERS, "far": 2**63 - 1}.items())
FEEDS = [{"x": normal(b, s, 4), "z": normal(b, s, seed=1)} for b, s in ((1, 1), (2, 3), (3, 2))]


def model_of(lines, outputs):
    constants = f"{CONSTANTS}, float half = {{0.5}}, int64 zero = {{0}}, int64 one = {{1}}"
    graph = f"g (float[B,S,4] x, float[B,S] z) => ({', '.join(outputs)}) <{constants}> {{{' '.join(lines)}}}"
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> {graph}')


def random_program(rng, length=14):
    """It grows by trial: a step stays if onnxruntime runs it at every size, and gives a modest result."""
    made, lines = {"tensor": ["x", "z"], "size": ["b", "s"]}, ["b = Shape<end=1>(x) s = Shape<start=1>(z)"]
    while len(lines) < length:
        (kind, step), name = rng.choice(STEPS), f"v{len(lines)}"
        (t, n), (u, m) = ([rng.choice(names[recent:]) for names in made.values()] for recent in (-2, 0))
        i, j = rng.choices(list(NUMBERS), k=2)
        line = step.format(y=name, t=t, u=u, n=n, m=m, i=i, j=j, a=rng.randint(-2, 2))
        try:
            trial = session(model_of([*lines, line], [name]))
            results = [trial.run(None, feed)[0] for feed in FEEDS]
        except Exception:
            continue
        if all(0 < each.size < 500 and np.abs(each).max() < 100 for each in results):
            lines.append(line)
            made[kind].append(name)
    return model_of(lines, made["tensor"][-3:])


@pytest.mark.parametrize("backend", [None, NNAPI_OPS, COREML_OPS], ids=["none", "nnapi", "coreml"])
def test_results_stay_at_every_size_and_a_second_run_changes_nothing(backend, request):
    for seed in range(request.config.getoption("--fuzz-rounds") // 2):
        model = ir.from_proto(random_program(random.Random(f"{backend and backend.stem} {seed}")))
        result = pw.optimize(model, backend=backend, verify=False).model
        assert not pw.optimize(result, backend=backend, verify=False).changed, seed
        if backend:
            result = pw.fuse(result, pw.partition(result, backend))
        assert_same_results(model, result, *FEEDS)


@pytest.mark.parametrize("size", ["Mod(b, two)", "Div(b, s)", "Sub(b, two)", "Cast<to=7>(small)"])
def test_a_computed_target_may_mean_copy(size):
    model = parse_model(f"""(float[B,S,4] x, float[1] small) => (y) <int64[1] two = {{2}}, int64[1] rest = {{-1}}> {{
        b = Shape<end=1>(x) s = Shape<start=1, end=2>(x) k = {size} t = Concat<axis=0>(k, rest)
        f = Flatten<axis=0>(x) y = Reshape(f, t) }}""")
    feed = {"x": normal(2, 3, 4), "small": np.zeros(1, np.float32)}
    assert_same_results(model, pw.optimize(model, verify=False).model, feed)
