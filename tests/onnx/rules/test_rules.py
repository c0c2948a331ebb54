"""Each built-in rule and lowering has cases in cases/: where it fires, where it must not, and then fuzzed."""

import re
from pathlib import Path

import pytest

import passwright as pw
from passwright.instruments import Instrument
from passwright.onnx.lowering import search
from passwright.onnx.rules import TOPICS
from passwright.passes.catalog import rules_in
from passwright.testing import assert_rewrites, assert_unchanged, fuzz, parse_model

RULES = {rule.name: rule for rule in rules_in(TOPICS)}
LOWERINGS = {rule.name: rule for rule in rules_in(search.lowering_topics())}


def read_cases():
    """A rule's name, then lines of `fires MODEL -> OPS LEFT` or `holds MODEL`. `@11` before a model is its opset."""
    for file in sorted(Path(__file__).with_name("cases").glob("*.txt")):
        for line in file.read_text().splitlines():
            if not line.startswith(" "):
                name = line
                continue
            kind, opset, text, ops = re.fullmatch(r"  (fires|holds) (?:@(\d+) )?(.*?)(?: ->(.*))?", line).groups()
            yield name, kind, parse_model(text, opset=int(opset or 18)), (ops or "").split()


CASES = list(read_cases())


def cases(wanted, names):
    return [pytest.param(n, model, ops, id=n) for n, kind, model, ops in CASES if kind == wanted and n in names]


class Once(Instrument):
    """Many lowerings apply to their own result, which the search never tries."""

    made = False

    def allow(self, step):
        return not self.made

    def after(self, step, model):
        self.made = True


def test_every_rule_has_a_case_of_each_kind():
    for wanted in ("fires", "holds"):
        assert {name for name, kind, *_ in CASES if kind == wanted} == RULES.keys() | LOWERINGS.keys()


@pytest.mark.parametrize(("name", "model", "ops"), cases("fires", RULES))
def test_rule_fires(name, model, ops):
    assert_rewrites(RULES[name], model, ops)


@pytest.mark.parametrize(("name", "model", "ops"), cases("fires", LOWERINGS))
def test_lowering_fires(name, model, ops):
    result = pw.optimize(model, passes=[LOWERINGS[name]], instruments=[Once()])
    assert sorted(node.op_type for node in result.model.graph if node.op_type != "Constant") == sorted(ops)
    assert result.verification


@pytest.mark.parametrize(("name", "model", "ops"), cases("holds", RULES | LOWERINGS))
def test_holds_back(name, model, ops):
    assert_unchanged((RULES | LOWERINGS)[name], model)


@pytest.mark.parametrize("name", [*RULES, *LOWERINGS])
def test_survives_fuzzing(name, request):
    examples = [model for each, _, model, _ in CASES if each == name]
    fired = fuzz((RULES | LOWERINGS)[name], examples, rounds=request.config.getoption("--fuzz-rounds"))
    assert fired > len(cases("fires", [name])), "it fired on no mutant"
