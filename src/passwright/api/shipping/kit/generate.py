"""Continue some tokens with the likeliest ones, until the cache is full. It is an example to port to your app.

usage: python generate.py TOKEN [TOKEN ...]
The model takes one token a call. Each cache has a fixed size, with its entries at the end, and a call gives only the
new entry. The mask has a place for each entry and one for the new token, and is 1 at those that are in use.
"""

import importlib
import json
import sys

import numpy as np

import onnx


def generate(tokens: list[int]) -> list[int]:
    check = importlib.import_module("check")
    graph = onnx.load(check.FOLDER / "model.onnx", load_external_data=False)
    state = json.loads(next(each.value for each in graph.metadata_props if each.key == "passwright.state"))
    names, model = [each.name for each in graph.graph.output], check.load_model()

    # A data set gives the shapes, and the inputs that never change, such as an encoder's keys and values.
    feed = {name: array.copy() for name, array in check.tensors(check.FOLDER / "test_data_set_0", "input").items()}
    carried = [(name, output, axis) for name, output, axis, is_kept in state["carried"] if not is_kept]
    for name in (state["mask"], *(name for name, *_ in carried)):
        feed[name][...] = 0

    for position in range(feed[state["mask"]].shape[1]):
        feed[state["tokens"][0]][...] = tokens[position]
        feed[state["mask"]][:, -1 - position :] = 1
        for name in state["positions"]:
            feed[name][...] = position
        outputs = dict(zip(names, model(feed)))
        for name, output, axis in carried:
            is_cache = axis is not None
            feed[name] = (
                np.delete(np.concatenate([feed[name], outputs[output]], axis), 0, axis) if is_cache else outputs[output]
            )
        if position + 1 == len(tokens):
            scores = next(each for each in outputs.values() if each.shape[-1] == state["vocabulary"])
            tokens = [*tokens, int(scores[0].argmax())]
    return tokens


if __name__ == "__main__":
    if not sys.argv[1:] or not all(map(str.isdecimal, sys.argv[1:])):
        sys.exit(__doc__)
    out = importlib.import_module("check").own_stdout()
    print(*generate(list(map(int, sys.argv[1:]))), file=out, flush=True)
