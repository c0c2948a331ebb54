"""Finding the parts of a `.pt2` file that would run code when torch loads or calls it.

torch unpickles some entries, loads compiled libraries, evaluates sizes and guards as Python, imports the modules that
a tree of inputs names, looks up ops by any dotted path, and pastes names into the source of `forward`.
"""

import ast
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import sympy

from passwright.fx.graph.torch_internals import size_functions

_OPERATOR = re.compile(
    r"torch\.ops(\.\w+){2,3}|torch\.sym_\w+|(math|_operator)\.[a-z]\w*|torch\._C\._set_grad_enabled|#[\w.]+:[\w.]+"
)
_BITWISE = re.compile(r"torch\.ops\.aten\.__i?(and|or|xor|lshift|rshift)__\.[A-Z]\w*")
_REACHES_OUT = re.compile(r"__|\b(from_file|save|load_library|import_module|triton\w*|call|attrgetter|methodcaller)\b")
"""Ops that read or write files, import, or call what they are given."""
_GUARD_NAMES = frozenset(("L", "abs", "bool", "float", "inf", "int", "math", "max", "min", "pow", "round", "torch"))
_GUARD_ATTRIBUTES = re.compile(r"size|stride|storage_offset|shape|item|sym_\w+|ceil|floor|trunc|isnan|inf|sqrt|log2")
_ENDS_A_STRING = re.compile(r"""["'\\\r\n]""")


def hazards(archive: Any) -> Iterator[str]:
    """What an open archive holds that only a trusted file may. Pickles are left to the restricted unpickler."""
    for name in archive.get_file_names():
        if name.startswith("data/aotinductor/"):
            yield "compiled code"
        elif name.startswith("models/"):
            yield from _in_program(json.loads(archive.read_bytes(name)), "")
        elif name.endswith("_config.json"):
            for path, payload in json.loads(archive.read_bytes(name))["config"].items():
                if not payload["path_name"].startswith(("tensor_", "weight_")):
                    yield f"the pickled object '{path}'"


def _in_program(part: Any, key: str) -> Iterator[str]:
    if isinstance(part, list):
        for each in part:
            yield from _in_program(each, key)
    elif isinstance(part, dict):
        for inner_key, each in part.items():
            yield from _in_program(inner_key, "key")
            is_written_by_repr = key == "arg" and inner_key in ("as_string", "as_strings")
            if inner_key != "metadata" and not is_written_by_repr:
                yield from _in_program(each, inner_key)
    elif isinstance(part, str) and not _is_harmless(part, key):
        yield f"the {key} {part[:80]!r}"


def _is_harmless(text: str, key: str) -> bool:
    if key in ("target", "as_operator"):
        return bool(_BITWISE.fullmatch(text) or (_OPERATOR.fullmatch(text) and not _REACHES_OUT.search(text)))
    if key == "expr_str":
        return all(map(_is_part_of_a_size, ast.walk(ast.parse(text, mode="eval"))))
    if key == "guards_code":
        return all(map(_is_part_of_a_guard, ast.walk(ast.parse(text, mode="eval"))))
    if key in ("in_spec", "out_spec"):
        return _imports_nothing(json.loads(text))
    if key in ("name", "as_name", "forward_arg_names"):
        return not text or text.isidentifier()
    return not _ENDS_A_STRING.search(text)


def _is_part_of_a_size(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        found = size_functions.get(node.id, getattr(sympy, node.id, None))
        is_term = isinstance(found, sympy.Basic) or (isinstance(found, type) and issubclass(found, sympy.Basic))
        return is_term or bool(re.fullmatch(r"[a-z]+\d+|OpaqueUnaryFn_\w+|BitwiseFn_\w+", node.id))
    if isinstance(node, ast.Constant):  # sympy evaluates the text that its functions are given
        return not isinstance(node.value, str) or bool(re.fullmatch(r"\w+|[-+.\de]+", node.value))
    return _is_arithmetic(node)


def _is_part_of_a_guard(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return node.id in _GUARD_NAMES
    if isinstance(node, ast.Attribute):
        return bool(_GUARD_ATTRIBUTES.fullmatch(node.attr))
    if isinstance(node, ast.Constant):
        return not _ENDS_A_STRING.search(str(node.value))
    return isinstance(node, ast.Subscript | ast.IfExp) or _is_arithmetic(node)


def _is_arithmetic(node: ast.AST) -> bool:
    """All but expressions are operators, keywords and the like."""
    kinds = ast.BinOp | ast.BoolOp | ast.Call | ast.Compare | ast.Tuple | ast.UnaryOp
    return not isinstance(node, ast.expr) or isinstance(node, kinds)


def _imports_nothing(tree: Any) -> bool:
    """For the JSON of a tree of inputs or outputs. Its contexts are JSON again, as text."""
    if isinstance(tree, list):
        return all(map(_imports_nothing, tree))
    if isinstance(tree, str):
        return _imports_nothing(json.loads(tree)) if tree.startswith(("[", "{")) else not _ENDS_A_STRING.search(tree)
    if not isinstance(tree, dict):
        return True
    if "__enum__" in tree and tree["fqn"].partition(":")[0] not in sys.modules:
        return False
    if tree.get("default_factory_module", "builtins") != "builtins":
        return False
    return _imports_nothing(list(tree.values()))
