"""The stages of a split model as one model again."""

from pathlib import Path

import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.onnx.graph.copying import Copier, model_like
from passwright.onnx.io import reader
from passwright.stages.manifest import read_manifest


def joined(path: Path) -> tuple[ir.Model, list[Path]]:
    """The model, with its weights left on disk, and the files of its stages."""
    manifest = read_manifest(path)
    files = [path.parent / stage.file for stage in manifest.stages]
    stages, copier = list(map(reader.read, files)), Copier()
    known: dict[str | None, ir.Value] = {}
    nodes: list[ir.Node] = []
    for graph in (stage.graph for stage in stages):
        for value in (*graph.inputs, *graph.initializers.values()):
            copier.values[value] = known[value.name] = known.get(value.name) or copier.value(value)
        nodes += copier.nodes(graph)
        known |= {value.name: value for value in copier.mapped(graph.outputs)}
    if missing := [name for name in manifest.outputs if name not in known]:
        raise InputError(f"no stage of {path} gives the output '{missing[0]}'")
    inputs = [known.get(name) or ir.val(name) for name in manifest.inputs]
    weights = [value for value in known.values() if value.const_value is not None]
    graph = Copier.graph_like(stages[0].graph, inputs, [known[name] for name in manifest.outputs], nodes, weights)
    model = model_like(stages[0], graph)
    for stage in stages:
        model.functions.update(stage.functions)
        model.opset_imports.update(stage.opset_imports)
    return model, files
