"""The pages of the manual that are made from docstrings. Run this file to rewrite them."""

import ast
import importlib
import inspect
import itertools
import textwrap
from pathlib import Path

from passwright.onnx.lowering import search
from passwright.onnx.rules import TOPICS
from passwright.passes.catalog import rules_in
from support import PUBLIC_MODULES

DOCS = Path(__file__).parents[1] / "docs" / "generated"


def rules_page():
    def tables(topics):
        for topic in topics:
            yield f"\n### {topic.__doc__.strip().rstrip('.')}\n\n| name | what it does |\n|---|---|\n"
            for rule in rules_in([topic]):
                said = " ".join(inspect.getdoc(rule).split()).replace("*", r"\*").replace("|", r"\|")
                yield f"| `{rule.name}` | {said} |\n"

    return "".join(
        [
            "# ONNX rules and lowerings\n\n",
            "This page is generated from the rules by `python tests/generated_docs.py`.\n\n",
            "## Rules\n\nThe default pipeline applies all of these. `--skip NAME` leaves one out.\n",
            *tables(TOPICS),
            "\n## Lowerings\n\nWith a backend, the `lower` pass chains these until the backend takes every op.\n",
            *tables(search.lowering_topics(approximate=True)),
        ]
    )


def signature(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([each for each in parameters if each.name != "self"]))


def documented_members(kind):
    """Each method, property and field that the class itself defines, and that has a docstring."""
    body = ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0].body
    for statement, following in itertools.pairwise([*body, None]):
        if isinstance(statement, ast.FunctionDef) and (text := ast.get_docstring(statement)):
            member = getattr(kind, statement.name)
            yield statement.name + (signature(member) if inspect.isfunction(member) else ""), text
        elif isinstance(statement, ast.Assign | ast.AnnAssign) and isinstance(following, ast.Expr):
            yield ast.unparse(getattr(statement, "target", None) or statement.targets[0]), following.value.value


def api_page():
    lines = ["# API reference", "", "This page is generated from the docstrings by `python tests/generated_docs.py`."]
    lines += ["The [drop-in modules](../migrating.md) have the interfaces of those that they replace."]
    for module in map(importlib.import_module, (name for name in PUBLIC_MODULES if "compat" not in name)):
        lines += ["", f"## `{module.__name__}`", "", inspect.getdoc(module)]
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            member = getattr(module, name)
            made_by_users = "__init__" in vars(member) and not hasattr(member, "__dataclass_fields__")
            called = signature(member) if inspect.isfunction(member) or made_by_users else ""
            lines += ["", f"### `{name}`", "", *([f"`{name}{called}`", ""] if called else []), inspect.getdoc(member)]
            members = documented_members(member) if inspect.isclass(member) else ()
            rows = [
                f"- `{title}`: {' '.join(text.split())}"
                for title, text in members
                if title[0] != "_" or "__call__" in title
            ]
            lines += ["", *rows] if rows else []
    return "\n".join(lines) + "\n"


PAGES = {"rules.md": rules_page, "api.md": api_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        (DOCS / file).write_text(page())
