"""The shape of the project: what is public, what an import loads, and the wheel."""

import importlib
import inspect
import logging
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import click
import pytest

import passwright
from passwright import cli
from support import PUBLIC_MODULES

HEAVY = {"jinja2", "networkx", "numpy", "onnx", "onnx_ir", "onnxruntime", "openvino", "rich", "torch"}
TRAP = Path(__file__).parent / "onnx/rules/traps/arithmetic/add_tiny_eps.onnxtxt"


def loaded_by(code):
    script = f"import sys; {code}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split()) & HEAVY


def test_importing_passwright_loads_nothing_heavy():
    assert not loaded_by("import passwright")


def test_no_folder_holds_more_than_16_files():
    tops = (Path(__file__).parents[1] / name for name in ("benchmarks", "docs", "examples", "src", "tests"))
    files = (file for top in tops for file in top.rglob("*") if file.is_file() and file.suffix != ".pyc")
    assert max(Counter(file.parent for file in files).values()) <= 16


def test_no_logging_filter_outlasts_a_job():
    passwright.optimize(TRAP)
    assert not logging.getLogger("onnx_ir.serde").filters


def test_private_names_of_torch_are_in_one_module():
    source = Path(passwright.__file__).parent
    private = re.compile(r"\btorch(\.\w+)*\._\w|^ *from torch\S* import .*\b_\w", re.MULTILINE)
    users = [
        file.name for file in source.rglob("*.py") if private.search(file.read_text().replace("__version__", "version"))
    ]
    assert users == ["torch_internals.py"]


def test_onnx_work_never_loads_torch():
    assert "torch" not in loaded_by(f"import passwright; passwright.optimize({str(TRAP)!r}, backend='nnapi')")


@pytest.mark.parametrize(
    ("backend", "module", "extra"), [("qnn", "onnxruntime_qnn", "qnn"), ("inductor", "torch", "torch")]
)
def test_a_missing_extra_is_named(backend, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(passwright.InputError, match=f"'{backend}' needs the '{extra}' extra"):
        passwright.partition(TRAP, backend)


def public_surface():
    def signature(function):
        parameters = inspect.signature(function).parameters.values()
        bare = [each.replace(annotation=each.empty) for each in parameters if not each.name.startswith("_")]
        return inspect.Signature(bare)

    for name in PUBLIC_MODULES:
        module = importlib.import_module(name)
        for exported in module.__all__:
            member = getattr(module, exported)
            yield f"{name}.{exported}{signature(member) if inspect.isfunction(member) else ''}"
            own = {*vars(member), *vars(member).get("__annotations__", ())} if inspect.isclass(member) else ()
            for attribute in sorted(
                each for each in own if not each.startswith("_") or each in ("__init__", "__call__")
            ):
                method = vars(member).get(attribute)
                yield f"  .{attribute}{signature(method) if inspect.isfunction(method) else ''}"
    context = click.Context(cli._passwright)
    for name in cli._passwright.list_commands(context):
        flags = (flag for each in cli._passwright.get_command(context, name).params for flag in each.opts)
        yield f"$ passwright {name} {' '.join(flag for flag in flags if flag.startswith('-'))}"


def test_the_public_surface_is_the_listed_one():
    """A released line of surface.txt goes only with a step in CHANGELOG.md. Run this file to rewrite it."""
    assert list(public_surface()) == Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_the_wheel_runs_the_main_job_outside_the_checkout(tmp_path):
    root = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, root], check=True)
    subprocess.run([sys.executable, "-m", "zipfile", "-e", next(tmp_path.glob("*.whl")), tmp_path], check=True)
    words = [
        "compile",
        root / "tests/onnx/rules/traps/layers/pad_second_user.onnxtxt",
        "-b",
        "coreml",
        "-o",
        "out.onnx",
        "--report",
        "r.html",
    ]
    where = subprocess.check_output(
        [sys.executable, "-c", "import passwright; print(passwright.__file__)"], cwd=tmp_path
    )
    assert where.decode().startswith(str(tmp_path))
    subprocess.run([sys.executable, "-m", "passwright", *words], cwd=tmp_path, check=True)
    assert (tmp_path / "passwright" / "py.typed").exists()


if __name__ == "__main__":
    Path(__file__).with_name("surface.txt").write_text("".join(f"{line}\n" for line in public_surface()))
