"""Reading support tables: TOML, onnxruntime's Markdown op tables, and plain lists of names."""

import dataclasses
import itertools
import os
import re
import sys
import tomllib
from pathlib import Path
from typing import Annotated, Any

import msgspec

from passwright.base.entry_points import installed, load_installed
from passwright.base.errors import InputError
from passwright.base.file_formats import checked
from passwright.base.files import StrPath, read_text
from passwright.base.wording import suggestion
from passwright.planning.chips import Chip, Count, IntScheme
from passwright.planning.speed import Speed
from passwright.planning.support import Support, dtype_name, op_key
from passwright.planning.tables.table import QDQ_CHAINS, Constraints, Table

VERSION = 1
_BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}

_OP_NAME = re.compile(r"[A-Za-z_][\w.:]*")
_Amount = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]


class _Limits(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The keys that may stand both at the top and under an op, where they override those at the top."""

    dtypes: tuple[str, ...] | None = None
    ranks: tuple[Count, ...] | None = None
    max_rank: Count | None = None
    static_shapes: bool | None = None
    opset: tuple[Count, ...] | None = None
    quantised: bool | None = None


class _OpSection(_Limits):
    constant_inputs: tuple[Count, ...] = ()
    attributes: dict[str, Any] = {}
    non_negative: tuple[str, ...] = ()
    equal_batches: bool = False
    equal_outputs: bool = False


class _Document(_Limits):
    ops: Any
    version: Count = VERSION
    name: str | None = None
    excepted: list[Any] = msgspec.field(default=[], name="except")
    domains: tuple[str, ...] = ()
    keep_qdq: bool = False
    together: tuple[tuple[str, ...], ...] = ()
    op: dict[str, _OpSection | Annotated[list[_OpSection], msgspec.Meta(min_length=1)]] = {}
    """`[op.NAME]` gives one set of constraints, and each `[[op.NAME]]` one of several."""
    integers: IntScheme | None = None
    gflops: _Amount | None = None
    crossing_ms: Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)] = Speed().crossing_ms
    transfer_gbps: _Amount = Speed().transfer_gbps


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
    except ValueError as error:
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
    document = _with_plain_keys(document)
    if isinstance(version := document.get("version"), int) and version > VERSION:
        raise InputError(f"it has format version {version}, and this passwright reads up to {VERSION}")
    if "ops" not in document:
        raise InputError('it has no \'ops\'; write ops = ["Conv", ...] or ops = "*"')
    if isinstance(document.get("op"), dict):
        document["op"] = {op: _with_plain_keys(keys) for op, keys in document["op"].items()}
    top = checked(document | {"integers": _with_plain_keys(document.get("integers"))}, _Document)
    ops = None if top.ops in ("*", ["*"]) else _op_names(top.ops, "'ops'")
    common, per_op = _constraints(top, Constraints(quantised=top.integers is not None)), {}
    for op, keys in top.op.items():
        if ops is not None and op_key(op) not in map(op_key, ops):
            raise InputError(f"[op.{op}] constrains an op that 'ops' does not list{suggestion(op, ops)}")
        per_op[op] = [_constraints(each, common) for each in (keys if isinstance(keys, list) else [keys])]
    is_quantised = any(each.quantised for each in (common, *itertools.chain(*per_op.values())))
    found = Table(
        name,
        ops,
        excepted=_op_names(top.excepted, "'except'"),
        domains=top.domains,
        common=common,
        per_op=per_op,
        together=[*top.together, *(QDQ_CHAINS if top.keep_qdq or is_quantised else [])],
    ).named(name if top.name is None else top.name.strip())
    found.speed = Speed(top.gflops, top.crossing_ms, top.transfer_gbps)
    if is_quantised or top.integers is not None:
        found.chip = Chip(name=found.name, integers=top.integers or IntScheme(), opsets=common.opset)
    return found


def _with_plain_keys(section: Any) -> Any:
    """Put the keys of a section, or of each in a list, in lower case and with underscores."""
    if isinstance(section, list):
        return list(map(_with_plain_keys, section))
    if not isinstance(section, dict):
        return section
    plain = {key.lower().replace("-", "_"): value for key, value in section.items()}
    if len(plain) < len(section):
        raise InputError("it gives a key twice, in different letter case")
    return plain


def _constraints(section: _Limits, inherited: Constraints) -> Constraints:
    keys = (field.name for field in dataclasses.fields(Constraints))
    stated = {key: value for key in keys if (value := getattr(section, key, None)) is not None}
    if section.opset is not None and (len(section.opset) != 2 or section.opset[0] > section.opset[1]):
        raise InputError("'opset' must be [first, last]")
    if section.dtypes is not None:
        stated["dtypes"] = tuple(map(dtype_name, section.dtypes))
    attributes = stated.get("attributes", {})
    stated["attributes"] = {name: value if isinstance(value, list) else [value] for name, value in attributes.items()}
    return dataclasses.replace(inherited, **stated)


def _op_names(names: object, where: str) -> list[str]:
    if not isinstance(names, list):
        raise InputError(f"{where} must be a list of op names, not {names!r}")
    for name in names:
        if not isinstance(name, str) or not _OP_NAME.fullmatch(name.strip()):
            raise InputError(f"{where} holds {name!r:.60}, which is not an op name")
    return [name.strip() for name in names]
