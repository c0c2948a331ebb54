"""The same calls on each drop-in pass manager and on the installed original, and then the deliberate differences."""

import importlib
import inspect
import itertools
import logging
import subprocess
import sys
from types import SimpleNamespace

import onnx_ir as ir
import pytest
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch.fx.passes import pass_manager as torch_plain
from torch.fx.passes.infra import pass_base
from torch.fx.passes.infra import pass_manager as torch_manager

import passwright as pw
from passwright.compat import infra_pass_manager as infra
from passwright.compat import onnx_passes
from passwright.compat import pass_manager as plain

torch_infra = SimpleNamespace(**vars(torch_manager) | {"PassBase": pass_base.PassBase})
ORIGINALS = {
    "infra_pass_manager": ["torch.fx.passes.infra.pass_manager", "torch.fx.passes.infra.pass_base"],
    "pass_manager": ["torch.fx.passes.pass_manager"],
    "onnx_passes": ["onnx_ir.passes"],
    "operator_support": ["torch.fx.passes.operator_support"],
    "fuser_utils": ["torch.fx.passes.utils.fuser_utils"],
    "partitioner": ["torch.fx.passes.infra.partitioner"],
}


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", ORIGINALS)
def test_names_and_signatures_are_those_of_the_original(name):
    ours = importlib.import_module(f"passwright.compat.{name}")
    theirs = {
        key: value
        for module in map(importlib.import_module, ORIGINALS[name])
        for key, value in vars(module).items()
        if not key.startswith("_") and getattr(value, "__module__", None) == module.__name__
    }
    assert sorted(ours.__all__) == sorted(theirs)
    for key, original in theirs.items():
        replacement = getattr(ours, key)
        assert replacement.__module__.startswith("passwright")
        if inspect.isclass(original) and issubclass(original, Exception):
            assert issubclass(replacement, original)
            continue
        assert parameters(replacement) == parameters(original), key
        for member, value in inspect.getmembers(original) if inspect.isclass(original) else ():
            if not member.startswith("_"):
                assert hasattr(replacement, member), (key, member)
                if inspect.isfunction(value) or inspect.ismethod(value):
                    assert parameters(getattr(replacement, member)) == parameters(value), (key, member)


def test_two_modules_need_no_torch():
    code = (
        "import sys; sys.modules['torch'] = None\n"
        "from passwright.compat import onnx_passes, pass_manager\n"
        "print(pass_manager.PassManager([abs])(-1), onnx_passes.PassResult(None, True).modified)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "1 True\n"


def outcome(work, *args):
    """What a call returns, or the names of the exception and its causes."""
    try:
        return work(*args)
    except Exception as error:
        names = []
        while error is not None:
            names.append(type(error).__name__)
            error = error.__cause__
        return names


def double(x):
    return x * 2


def increment(x):
    return x + 1


def edited(api):
    manager = api.PassManager.build_from_passlist([double, increment, double])
    results = [manager(1)]
    manager.replace_pass(increment, api.loop_pass(increment, 3))
    manager.remove_pass(None)
    results.append(manager(1))
    manager.remove_pass(["double"])
    manager.add_pass(str)
    return [*results, manager(1), [each.__name__ for each in manager.passes]]


def constrained_later(api):
    manager = api.PassManager([double, increment])
    manager.validate()
    manager.add_constraint(api.this_before_that_pass_constraint(increment, double))
    return manager(1)


def wrapped_order(builder, order):
    def scenario(api):
        passes = [api.loop_pass(double, 2), api.log_hook(increment)][::order]
        return api.PassManager(passes, [getattr(api, builder)(double, increment)])(1)

    return scenario


@pytest.mark.parametrize(
    "scenario",
    [
        edited,
        constrained_later,
        *itertools.starmap(
            wrapped_order,
            itertools.product(["this_before_that_pass_constraint", "these_before_those_pass_constraint"], [1, -1]),
        ),
        lambda api: api.PassManager()(None),
        lambda api: api.PassManager([bool, lambda flag: [flag]])(0),
        lambda api: api.PassManager([lambda x: 1 / x])(0),
        lambda api: api.inplace_wrapper(list.append)([1], 2),
        lambda api: api.loop_pass(double, predicate=lambda x: x < 100)(3),
        lambda api: api.loop_pass(double),
        lambda api: api.loop_pass(double, 1, bool),
        lambda api: api.loop_pass(double, 0)(1),
    ],
)
def test_the_plain_manager_agrees(scenario):
    assert outcome(scenario, plain) == outcome(scenario, torch_plain)


def test_log_hook_logs_at_its_level(caplog):
    assert plain.log_hook(double, logging.WARNING)(21) == 42
    assert [(record.levelno, record.message) for record in caplog.records] == [(logging.WARNING, "double returned 42")]


def traced():
    return torch.fx.symbolic_trace(lambda x: torch.sin(torch.sin(torch.sin(x))))


def one_sin_to_cos(api):
    class OneSinToCos(api.PassBase):
        def call(self, graph_module):
            found = graph_module.graph.find_nodes(op="call_function", target=torch.sin)
            for node in found[:1]:
                node.target = torch.cos
            return api.PassResult(graph_module, bool(found))

    return OneSinToCos()


def recorder(log, name):
    def record(module):
        log.append(name)
        return pass_base.PassResult(module, False)

    record.__name__ = name
    return record


@pytest.mark.parametrize("steps", [None, 1, 2, 9])
@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize("passes_from", [infra, torch_infra])
def test_the_infra_manager_agrees(steps, checked, passes_from):
    def scenario(api):
        log = []
        manager = api.PassManager([one_sin_to_cos(passes_from)], steps=steps, run_checks_after_each_pass=checked)
        manager.add_pass(api.PassManager([recorder(log, "nested")]))
        manager.add_checks(lambda module: log.append(module.code.count("torch.cos")))
        module, modified = manager(traced())
        return module(torch.ones(())), modified, log, manager(module).modified

    assert scenario(infra) == scenario(torch_infra)


def test_every_order_is_solved_and_validated_alike():
    def scenario(api, order, pairs):
        log = []
        passes = {name: recorder(log, name) for name in "abc"}
        constraints = [api.this_before_that_pass_constraint(passes[a], passes[b]) for a, b in pairs]
        manager = api.PassManager([passes[name] for name in order], constraints)
        return outcome(manager.validate_constraints), outcome(lambda: manager(torch.nn.ReLU()).modified), log

    for order in itertools.permutations("abc"):
        for pairs in ([], ["ab", "bc"], ["ab", "bc", "ca"]):
            assert scenario(infra, order, pairs) == scenario(torch_infra, order, pairs)


@pytest.mark.parametrize(
    "scenario",
    [
        lambda api: api.pass_result_wrapper(None),
        lambda api: api.pass_result_wrapper(lambda module: None)("module"),
        lambda api: api.pass_result_wrapper(lambda module: 3)("module"),
        lambda api: api.pass_result_wrapper(lambda module: pass_base.PassResult(1, False))("module"),
        lambda api: api.pass_result_wrapper(lambda module: torch.nn.ReLU())("module").modified,
        lambda api: api.pass_result_wrapper(one_sin_to_cos(api)).__name__,
        lambda api: api.PassManager().add_checks(lambda a, b: None),
        lambda api: api.PassBase(),
        lambda api: outcome(api.PassManager([lambda module: None]), traced())[1:],
        lambda api: outcome(api.PassManager([lambda module: 1 / 0]), traced())[1:],
    ],
)
def test_infra_helpers_and_errors_agree(scenario):
    assert outcome(scenario, infra) == outcome(scenario, torch_infra)


@pytest.mark.parametrize(("given", "run"), [("abb", "abb"), ("aab", "aab"), ("baba", "aabb")])
def test_a_pass_may_appear_twice(given, run):
    log = []
    passes = {name: recorder(log, name) for name in "ab"}
    infra.PassManager([passes[name] for name in given], [infra.this_before_that_pass_constraint(*passes.values())])(
        None
    )
    assert "".join(log) == run


def test_ensures_sees_the_output():
    class Replace(infra.PassBase):
        def call(self, graph_module):
            return infra.PassResult("new", True)

        def ensures(self, graph_module):
            self.seen = graph_module

    replace = Replace()
    replace("old")
    assert replace.seen == "new"


def test_checks_add_up_and_their_failures_can_be_suppressed(caplog):
    log = []
    manager = infra.PassManager([recorder(log, "pass")])
    manager.add_checks(lambda module: log.append("first"))
    manager.add_checks(lambda module: 1 / 0)
    assert outcome(manager, None) == ["ZeroDivisionError"]
    manager.suppress_check_failures = True
    manager(None)
    assert log == ["first", "first", "pass"]
    assert "division by zero" in caplog.text


def test_a_failure_names_the_pass_and_those_before_it():
    with pytest.raises(pw.PassError, match=r"'double' .*after first"):
        infra.PassManager([recorder([], "first"), double])(None)


def onnx_model():
    return ir.from_onnx_text("""
        <ir_version: 10, opset_import: ["" : 20]>
        main (float[2] x) => (float[2] y) { unused = Abs(x)  a = Sin(x)  y = Sin(a) }
    """)


def onnx_pass(api, base="InPlacePass", **members):
    def call(self, model):
        found = [node for node in model.graph if node.op_type == "Sin"]
        for node in found[:1]:
            node.op_type = "Cos"
        return api.PassResult(model, bool(found))

    return type("Step", (getattr(api, base),), {"call": call} | members)()


def raising(error):
    def hook(self, model):
        raise error

    return hook


@pytest.mark.parametrize(
    "build",
    [
        onnx_pass,
        lambda api: onnx_pass(api, "FunctionalPass"),
        lambda api: onnx_pass(api, "PassBase"),
        lambda api: onnx_pass(api, call=lambda self, model: None),
        lambda api: onnx_pass(api, call=lambda self, model: api.PassResult(model.clone(), True)),
        lambda api: onnx_pass(api, call=lambda self, model: ir.passes.PassResult(model, False)),
        lambda api: onnx_pass(
            api,
            "PassBase",
            in_place=False,
            changes_input=True,
            call=lambda self, model: api.PassResult(model.clone(), True),
        ),
        lambda api: onnx_pass(api, requires=raising(KeyError())),
        lambda api: onnx_pass(api, requires=raising(api.PreconditionError())),
        lambda api: onnx_pass(api, ensures=raising(api.PreconditionError())),
        lambda api: api.functionalize(onnx_pass(api)),
        lambda api: api.functionalize(RemoveUnusedNodesPass()),
        lambda api: api.Sequential(),
        lambda api: api.Sequential(RemoveUnusedNodesPass(), onnx_pass(api)),
        lambda api: api.Sequential(api.functionalize(onnx_pass(api)), onnx_pass(ir.passes)),
        lambda api: api.Sequential(onnx_pass(api, call=raising(OSError()))),
        lambda api: api.PassManager([onnx_pass(api)], steps=5),
        lambda api: api.PassManager([onnx_pass(api)], steps=0),
        lambda api: api.PassManager([api.PassManager([onnx_pass(api)])], steps=3, early_stop=False),
        lambda api: api.PassManager([onnx_pass(api, ensures=raising(OSError()))]),
    ],
)
def test_onnx_passes_agree(build):
    def scenario(api):
        step, model = build(api), onnx_model()
        result = step(model)
        graphs = [[node.op_type for node in each.graph] for each in (model, result.model)]
        declared = step.in_place, step.changes_input, step.destructive
        return graphs, declared, result.modified, result.model is model, step(result).modified

    assert outcome(scenario, onnx_passes) == outcome(scenario, ir.passes)


def test_drop_in_passes_join_a_pipeline():
    assert pw.Pipeline([infra.PassManager([one_sin_to_cos(infra)])])(traced()).model.code.count("torch.cos") == 1
    assert pw.Pipeline([onnx_pass(onnx_passes)])(onnx_model()).changed


def test_passes_are_sorted_by_the_function_that_torch_keeps_private():
    from passwright.compat.infra_pass_manager import _topological_sort_passes, this_before_that_pass_constraint

    a, b, c = (lambda module: module for _ in range(3))
    assert _topological_sort_passes([a, b, c], [this_before_that_pass_constraint(c, a)]) == [b, c, a]
    with pytest.raises(RuntimeError, match="Circular dependency"):
        _topological_sort_passes([a, b], [this_before_that_pass_constraint(*pair) for pair in ((a, b), (b, a))])
