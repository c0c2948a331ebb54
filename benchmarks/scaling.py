"""Ten times the nodes should cost ten times the time: the ONNX driver, the planner, fusing and quantising."""

import gc
import time

import numpy as np
import onnx_ir as ir
import psutil

import passwright as pw
from passwright.onnx import rule

SIZES, REPEATS = (10_000, 100_000), 3


@rule("Relu")
def relu_of_relu(node, op):
    inner = node.inputs[0].producer()
    return inner.outputs[0] if inner and inner.op_type == "Relu" else None


def residual_chain(count):
    """One long path, with a skip edge, a shared constant, two rewrites and a refused op in every ten nodes."""
    x = value = ir.val("x", ir.DataType.FLOAT, ["batch", 8])
    shared = ir.val("shared", const_value=ir.tensor(np.full(8, 0.5, np.float32)))
    nodes = []

    def add(op_type, *inputs):
        nodes.append(ir.node(op_type, inputs))
        return nodes[-1].outputs[0]

    for _ in range(count // 10):
        side = add("Sigmoid", value)
        body = add("Relu", add("Relu", add("Mul", value, shared)))
        body = add("Erf", add("Tanh", add("Identity", body)))
        value = add("Sin", add("Add", add("Abs", body), side))
    value.type, value.shape = x.type, x.shape
    graph = ir.Graph([x], [value], nodes=nodes, initializers=[shared], opset_imports={"": 18}, name="chain")
    return ir.Model(graph, ir_version=10)


def seconds(work, count):
    best = float("inf")
    for _ in range(REPEATS):
        model = residual_chain(count)
        plan = pw.partition(model, ~pw.ops("Erf")) if work is fusing else None
        gc.collect()
        start = time.process_time()
        work(model, plan)
        best = min(best, time.process_time() - start)
    return best


def one_rule(model, plan):
    pw.Pipeline([relu_of_relu])(model, in_place=True)


def default_pipeline(model, plan):
    pw.optimize(model, verify=False, in_place=True)


def planning(model, plan):
    return pw.partition(model, ~pw.ops("Erf")).partitions


def fewest_partitions(model, plan):
    backends = [pw.ops("Relu", "Erf", "Mul").named("a"), (~pw.ops("Erf")).named("b"), (~pw.ops("Sin")).named("c")]
    return pw.partition(model, backends, minimize="partitions").partitions


def fusing(model, plan):
    pw.fuse(model, plan)


def quantising(layers):
    """The CPU seconds of `int8` on a residual perceptron, with those of the child process that runs it."""
    rng = np.random.default_rng(0)
    x = value = ir.val("x", ir.DataType.FLOAT, [4, 32])
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": 21}, name="perceptron")
    for number in range(layers):
        weight = ir.val(f"w{number}", const_value=ir.tensor(rng.standard_normal((32, 32), np.float32) / 20))
        graph.initializers.add(weight)
        graph.append(ir.node("MatMul", [value, weight]))
        graph.append(ir.node("Tanh", graph[-1].outputs))
        graph.append(ir.node("Add", [*graph[-1].outputs, value]))
        value = graph[-1].outputs[0]
    value.type, value.shape = x.type, x.shape
    graph.outputs.append(value)
    samples, start = [{"x": rng.standard_normal((4, 32), np.float32)} for _ in range(8)], cpu_seconds()
    pw.optimize(ir.Model(graph, ir_version=10), precision="int8", inputs=samples, max_error=0.3)
    return cpu_seconds() - start


def cpu_seconds():
    return sum(sum(each.cpu_times()[:4]) for each in (psutil.Process(), *psutil.Process().children(recursive=True)))


if __name__ == "__main__":
    print(f"{'':18}{SIZES[0]:>9,}{SIZES[1]:>9,}  ratio")
    for work in (one_rule, default_pipeline, planning, fewest_partitions, fusing):
        small, large = (seconds(work, count) for count in SIZES)
        print(f"{work.__name__:18}{small:8.2f}s{large:8.2f}s{large / small:7.1f}", flush=True)
    _, small, large = map(quantising, (4, 100, 1000))  # the first starts the child process
    print(f"{'int8, 100 layers':18}{small:8.2f}s{large:8.2f}s{large / small:7.1f}")
