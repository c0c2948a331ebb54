"""Reading support tables: TOML, onnxruntime's Markdown op tables, and plain lists of names."""

import dataclasses
import itertools
import math
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from passwright.base.entry_points import installed, load_installed
from passwright.base.errors import InputError
from passwright.base.files import StrPath, read_text
from passwright.base.wording import suggestion
from passwright.planning.speed import Speed
from passwright.planning.support import Support, dtype_name, op_key
from passwright.planning.tables.table import QDQ_CHAINS, Constraints, Table

VERSION = 1
_BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}

_COMMON_KEYS = ("dtypes", "ranks", "max_rank", "static_shapes", "opset", "quantised")
_OP_KEYS = (*_COMMON_KEYS, "constant_inputs", "attributes", "non_negative", "equal_batches", "equal_outputs")
_TABLE_KEYS = (
    "version",
    "name",
    "ops",
    "except",
    "domains",
    "keep_qdq",
    "together",
    "op",
    *_COMMON_KEYS,
    *Speed._fields,
)
_OP_NAME = re.compile(r"[A-Za-z_][\w.:]*")


def table_names() -> list[str]:
    """Those of the built-in tables, and of those that installed packages offer."""
    return [*_BUILT_IN, *map(str.lower, installed("tables"))]


def table(source: StrPath) -> Support:
    """A built-in or installed table by name, or the table in a `.toml`, `.md` or plain text file."""
    path = _BUILT_IN.get(source.lower(), Path(source)) if isinstance(source, str) else Path(source)
    if not path.suffix and not os.path.lexists(path):
        points = {name.lower(): point for name, point in installed("tables").items()}
        if str(source).lower() not in points:
            hint = suggestion(str(source), table_names()) or f"; give a table file or one of {', '.join(table_names())}"
            raise InputError(f"unknown backend '{source}'{hint}")
        path = Path(load_installed(points[str(source).lower()], "table"))
    text, name, suffix = read_text(path), re.sub(r"[^\w.+-]", "_", path.stem), path.suffix.lower()
    try:
        if suffix == ".toml":
            return _from_toml(tomllib.loads(text), name)
        return _from_names(_markdown_names(text) if suffix == ".md" else _plain_names(text), name)
    except (tomllib.TOMLDecodeError, InputError) as error:
        raise InputError(f"the table {path} is broken: {error}") from error
    except RecursionError:
        raise InputError(f"the table {path} is broken: it nests too deeply") from None


def _plain_names(text: str) -> list[str]:
    words = re.split(r"[\s,;]+", re.sub(r"#.*", "", text))
    return [name for word in words if (name := word.strip("\"'"))]


def _markdown_names(text: str) -> list[str]:
    """The first column of each table. Its note column is prose, which nothing can check."""
    cells = [line.strip().split("|")[1].strip(" \t`*") for line in text.splitlines() if line.strip().startswith("|")]
    is_rule = [re.fullmatch(r":?-+:?", cell) is not None for cell in cells]
    return [cell for cell, rule, heading in zip(cells, is_rule, [*is_rule[1:], False]) if cell and not rule | heading]


def _from_names(ops: list[str], name: str) -> Table:
    if not ops:
        raise InputError("it lists no ops")
    return Table(name, _op_names(ops, "the list"))


def _from_toml(document: dict[str, Any], name: str) -> Support:
    top = _section(document, _TABLE_KEYS, "the table")
    if _one(top, "version", int, VERSION) > VERSION:
        raise InputError(f"it has format version {top['version']}, and this passwright reads up to {VERSION}")
    if "ops" not in top:
        raise InputError('it has no \'ops\'; write ops = ["Conv", ...] or ops = "*"')
    ops = None if top["ops"] in ("*", ["*"]) else _op_names(top["ops"], "'ops'")
    common = _constraints(top, Constraints())
    per_op = {
        op: [_constraints(_section(each, _OP_KEYS, f"[op.{op}]"), common) for each in _alternatives(keys)]
        for op, keys in _one(top, "op", dict, {}).items()
    }
    for op in per_op:
        if ops is not None and op_key(op) not in map(op_key, ops):
            raise InputError(f"[op.{op}] constrains an op that 'ops' does not list{suggestion(op, ops)}")
    together = [_many({"together": chain}, "together", str) for chain in _many(top, "together", list)]
    constraints = [common, *itertools.chain(*per_op.values())]
    keeps_qdq = _one(top, "keep_qdq", bool, False) or any(each.quantised for each in constraints)
    found = Table(
        name,
        ops,
        excepted=_op_names(top.get("except", []), "'except'"),
        domains=_many(top, "domains", str),
        common=common,
        per_op=per_op,
        together=[*together, *(QDQ_CHAINS if keeps_qdq else [])],
    )
    found.speed = Speed(**{key: _amount(top, key) for key in Speed._fields if key in top})
    return found.named(_one(top, "name", str, name).strip())


def _alternatives(keys: object) -> list[object]:
    """`[op.NAME]` gives one set of constraints, and each `[[op.NAME]]` one of several."""
    return keys if isinstance(keys, list) and keys else [keys]


def _amount(keys: dict[str, Any], key: str) -> float:
    value = keys[key]
    if type(value) not in (int, float) or not 0 <= value < math.inf or (value == 0 and key != "crossing_ms"):
        raise InputError(f"'{key}' must be a number above 0, not {value!r}")
    return float(value)


def _constraints(keys: dict[str, Any], inherited: Constraints) -> Constraints:
    found: dict[str, Any] = {key: _many(keys, key, int) for key in ("ranks", "opset", "constant_inputs") if key in keys}
    if "opset" in found and (len(found["opset"]) != 2 or found["opset"][0] > found["opset"][1]):
        raise InputError("'opset' must be [first, last]")
    if "dtypes" in keys:
        found["dtypes"] = tuple(map(dtype_name, _many(keys, "dtypes", str)))
    attributes = _one(keys, "attributes", dict, {})
    return dataclasses.replace(
        inherited,
        max_rank=_one(keys, "max_rank", int, inherited.max_rank),
        static_shapes=_one(keys, "static_shapes", bool, inherited.static_shapes),
        quantised=_one(keys, "quantised", bool, inherited.quantised),
        attributes={name: value if isinstance(value, list) else [value] for name, value in attributes.items()},
        non_negative=_many(keys, "non_negative", str),
        equal_batches=_one(keys, "equal_batches", bool, False),
        equal_outputs=_one(keys, "equal_outputs", bool, False),
        **found,
    )


def _section(keys: object, known: Iterable[str], where: str) -> dict[str, Any]:
    if not isinstance(keys, dict):
        raise InputError(f"{where} must be a section of keys")
    section = {key.lower().replace("-", "_"): value for key, value in keys.items()}
    if len(section) < len(keys):
        raise InputError(f"{where} gives a key twice, in different letter case")
    for key in section:
        if key not in known:
            raise InputError(f"{where} has the unknown key '{key}'{suggestion(key, known)}")
    return section


_KINDS = {int: "a whole number", str: "quoted text", bool: "true or false", list: "a list", dict: "a section"}


def _is(value: object, kind: type) -> bool:
    return type(value) is kind and not (isinstance(value, int) and value < 0)


def _one(keys: dict[str, Any], key: str, kind: type, default: Any) -> Any:
    if key in keys and not _is(keys[key], kind):
        raise InputError(f"'{key}' must be {_KINDS[kind]}, not {keys[key]!r}")
    return keys.get(key, default)


def _many(keys: dict[str, Any], key: str, kind: type) -> tuple[Any, ...]:
    items = _one(keys, key, list, [])
    for item in items:
        if not _is(item, kind):
            raise InputError(f"each item of '{key}' must be {_KINDS[kind]}, not {item!r}")
    return tuple(items)


def _op_names(names: object, where: str) -> list[str]:
    if not isinstance(names, list):
        raise InputError(f"{where} must be a list of op names, not {names!r}")
    for name in names:
        if not isinstance(name, str) or not _OP_NAME.fullmatch(name.strip()):
            raise InputError(f"{where} holds {name!r:.60}, which is not an op name")
    return [name.strip() for name in names]
