"""Small models written in ONNX's text syntax, and checks of what a pass makes of them."""

import difflib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

import onnx
import passwright
from passwright.onnx.frontend.dialect import DIALECT
from passwright.onnx.graph.operators import stored_tensor
from passwright.onnx.graph.walk import is_standard, op_name, subgraphs
from passwright.onnx.io import reader
from passwright.onnx.rules.annotation import InferShapes


def parse_model(text: str, *, opset: int = 18) -> ir.Model:
    """A model from ONNX text. The header and the graph's name may be left out, and so may the outputs' types."""
    text = re.sub(r"\A(\s*#.*\n)*\s*", "", text)
    if not text.startswith("<"):
        version = max(7, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))
        imports = f'"" : {opset}, "com.microsoft" : 1' if "com.microsoft." in text else f'"" : {opset}'
        name = "example " if text.startswith("(") else ""
        text = f"<ir_version: {version}, opset_import: [{imports}]>\n{name}{text}"
    model = reader.from_proto(reader.parse_text(text))
    if any(value.type is None for value in model.graph.outputs):
        InferShapes().run(model)
    return model


def assert_rewrites(
    passes: Any, before: str | ir.Model, after: str | ir.Model | Sequence[str], *, opset: int = 18
) -> None:
    """Check that the passes turn one model into another, and that onnxruntime finds the results unchanged.

    The names of intermediate values don't matter. `after` may also be just the op types that are left, in order.
    """
    result = passwright.optimize(_model(before, opset), passes=_passes(passes))
    if isinstance(after, str | ir.Model):
        expected, actual = list(_listing(_model(after, opset).graph, {})), list(_listing(result.model.graph, {}))
    else:
        expected = list(after)
        actual = [op_name(node) for node in result.model.graph if not is_standard(node, "Constant")]
    if expected != actual:
        raise AssertionError("\n".join(difflib.unified_diff(expected, actual, "expected", "actual", n=99, lineterm="")))
    if not result.verification:
        raise AssertionError(f"the result is as expected, but verification was {result.verification}")


def assert_unchanged(passes: Any, model: str | ir.Model, *, opset: int = 18) -> None:
    """Check that the passes leave a model alone."""
    given = _model(model, opset)
    result = passwright.optimize(given, passes=_passes(passes), verify=False)
    if DIALECT.fingerprint(result.model).structure != DIALECT.fingerprint(given).structure:
        steps = ", ".join(dict.fromkeys(step.name for step in result.trace if step.changed and step.atomic))
        raise AssertionError("\n".join([f"{steps or 'a pass'} changed the model into", *DIALECT.lines(result.model)]))


def _model(given: str | ir.Model, opset: int) -> ir.Model:
    return parse_model(given, opset=opset) if isinstance(given, str) else given


def _passes(given: Any) -> Any:
    return given if isinstance(given, str | list | tuple) else [given]


def _listing(graph: ir.Graph, numbers: dict[ir.Value, str]) -> Iterator[str]:
    """The graph with constants written out where they are used, and other values numbered."""

    def shown(value: ir.Value | None) -> str:
        if value is None:
            return "_"
        if (tensor := stored_tensor(value, 4)) is not None:
            return f"{tensor.dtype.name.lower()}{list(tensor.shape.numpy())}{tensor.numpy().ravel().tolist()}"
        return numbers.setdefault(value, f"%{len(numbers)}")

    yield f"({', '.join(map(shown, graph.inputs))})"
    for node in graph:
        if not is_standard(node, "Constant"):
            held = {name: each.value for name, each in node.attributes.items()}
            plain = sorted((name, str(value)) for name, value in held.items() if not isinstance(value, ir.Graph))
            arguments = [*map(shown, node.inputs), *(f"{name}={value}" for name, value in plain)]
            yield f"{', '.join(map(shown, node.outputs))} = {op_name(node)}({', '.join(arguments)})"
            yield from (f"  {line}" for body in subgraphs(node) for line in _listing(body, numbers))
    yield f"=> ({', '.join(map(shown, graph.outputs))})"
