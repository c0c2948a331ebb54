"""Holding a state that would grow without bound."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass


@dataclass(frozen=True)
class HoldState(Pass):
    """Clip each of these inputs to plus or minus its bound."""

    bounds: Mapping[str, float]

    def run(self, model: ir.Model) -> bool:
        editor = Editor(model)
        for value in [value for value in model.graph.inputs if value.name in self.bounds]:
            uses, bound = value.uses(), self.bounds[str(value.name)]
            held = editor.insert(editor.graph[0], "Clip", value, min=-bound, max=bound)
            for reader, position in uses:
                editor.set_input(reader, position, held)
        return bool(self.bounds)
