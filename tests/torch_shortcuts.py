"""Work that torch repeats for every export, and that gives the same result each time in these tests."""

import functools

from torch._export import utils
from torch.onnx._internal.exporter._registration import ONNXRegistry


def remember_what_torch_recomputes():
    ONNXRegistry.from_torchlib = classmethod(functools.cache(ONNXRegistry.from_torchlib.__func__))
    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
    collect, known = utils._collect_all_valid_cia_ops_for_namespace, {}

    def collect_once(namespace):
        """Again only once the namespace has more ops."""
        if (key := (namespace.name, len(namespace._dir))) not in known:
            known[key] = collect(namespace)
        return known[key]

    utils._collect_all_valid_cia_ops_for_namespace = collect_once
