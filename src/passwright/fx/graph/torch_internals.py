"""Every private name of torch that passwright uses, each with the reason that no public one will do."""

import contextlib
import copy
import importlib
import operator
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, cast
from unittest import mock

import torch
from torch.fx import Graph, Node

from passwright.base.errors import InputError


def _private(*places: str) -> Any:
    """What is at the first of these places, each written `module:name`, that this version of torch has."""
    for place in places:
        module, _, name = place.partition(":")
        try:
            return operator.attrgetter(name)(importlib.import_module(module))
        except (AttributeError, ImportError):
            continue
    raise InputError(
        f"passwright needs {places[0].replace(':', '.')}, which torch {torch.__version__} lacks; "
        "upgrade passwright, or install a version of torch that its manual lists as tested"
    )


if TYPE_CHECKING:
    from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
    from torch.utils import _pytree as pytree
else:
    # The classes of ops, and of what export records in meta["val"], have no public name.
    HigherOrderOperator, OpOverload = _private("torch._ops:HigherOrderOperator"), _private("torch._ops:OpOverload")
    OpOverloadPacket = _private("torch._ops:OpOverloadPacket")
    FakeTensor, FakeTensorMode = _private("torch._subclasses:FakeTensor"), _private("torch._subclasses:FakeTensorMode")
    pytree = _private("torch.utils:_pytree")  # an exported program's inputs and outputs are its trees

decomposition_table = _private("torch._decomp:decomposition_table")  # the public one lacks those of core ops
enable_python_dispatcher = _private("torch._dispatch.python:enable_python_dispatcher")  # or ops fix symbolic sizes
qualified_name = _private("torch.fx.node:_get_qualified_name")  # the names that torch's partitioner takes
tensor_metadata = _private("torch.fx.passes.shape_prop:_extract_tensor_metadata")  # ShapeProp runs whole graphs
_side_effectful_functions = _private("torch.fx.node:_side_effectful_functions")  # `Node.is_impure` needs a node
size_functions = _private("torch.utils._sympy.functions:__dict__")  # what a stored size may call, beside sympy's own
_effect_of = _private(  # schemas don't say that an op prints
    "torch._higher_order_ops.effects:_get_effect", "torch._higher_order_ops.effects:SIDE_EFFECTS.get"
)

__all__ = ["FakeTensor", "FakeTensorMode", "HigherOrderOperator", "OpOverload", "OpOverloadPacket", "pytree"]

Dropout = _private("torch.nn.modules.dropout:_DropoutNd")  # the only base that all dropout modules share
MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # their public views leave out ties and None
PUBLIC_PACKAGES = {"torch._C._nn": "torch.nn.functional", "torch._jit_internal": "torch.nn.functional"}
C_PACKAGES = ("torch._C._linalg", "torch._C._fft", "torch._C._special")  # the `__module__` of public functions
LOADER_LOG = "torch._export.serde.serialize"  # its warning about a pickle has a broken format
_EDGE_CLASSES = ("BackendOpOverload", "EdgeOpOverload")

is_copy_on_write: Callable[[torch.Tensor], bool] = _private("torch._C:_is_cow_tensor")
data_address: Callable[[torch.Tensor], int] = _private(  # `data_ptr` counts as a write, and so takes that mark away
    "torch:Tensor.const_data_ptr", "torch._C:_data_address"
)


def mark_copy_on_write(tensor: torch.Tensor) -> None:
    """Any write takes this mark away, and nothing public notices a write through `.data`."""
    tensor.detach()._lazy_clone()


def storage_holders(tensor: torch.Tensor) -> int:
    """How many tensors share its memory, itself included."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)) - 1  # the storage object is one too


def storage_identity(tensor: torch.Tensor) -> int:
    """An address would not do, as empty and fake storages all have 0."""
    return int(tensor.untyped_storage()._cdata)


def is_compile_weight(argument: Any) -> bool:
    """torch.compile passes weights as arguments, and only this mark tells a buffer from an input."""
    return isinstance(argument, torch.nn.Parameter) or hasattr(argument, "_dynamo_static_input_type")


def schema_of(op: Any) -> Any:
    """Only the schema says what an op writes and aliases."""
    return op._schema


def registered_op(target: Any) -> Any:
    """The op of torch's behind one of ExecuTorch's edge ops, which wrap it without saying so. Others are themselves."""
    return target._op if type(target).__name__ in _EDGE_CLASSES else target


def example_sizes(shapes: Any) -> Any:
    """The size of each symbol when the program was traced. Its name differs between versions."""
    return shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val


def raising_on_new_guards(shapes: Any) -> AbstractContextManager[Any]:
    """Older versions have no such switch, but all call this method before they add a guard."""
    if hasattr(shapes, "error_on_new_guards"):
        return cast(AbstractContextManager[Any], shapes.error_on_new_guards())
    return mock.patch.object(shapes, "_check_frozen", side_effect=RuntimeError("it depends on a dynamic size"))


def subtrees(structure: Any) -> list[Any]:
    """The parts of a pytree spec. Their name differs between versions."""
    return list(structure.children() if hasattr(structure, "children") else structure.children_specs)


def has_side_effect(op: Any) -> bool:
    return bool(_effect_of(op)) or op in _side_effectful_functions


def has_kernel(op: Any) -> bool:
    """TorchScript adds overloads for lists and numbers, which only the dispatcher tells apart."""
    return bool(torch._C._dispatch_has_kernel(op.name()))


def is_composite(op: Any) -> bool:
    """`op.decompose` is public, but asking whether it would work is not."""
    return bool(op._can_decompose())


def decompose_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():  # or the tracer records the op itself
        return op.decompose(*args, **kwargs)


def resolve_overload(packet: Any, args: Any, kwargs: Any) -> Any:
    """Calling a packet picks an overload, but does not say which."""
    return getattr(packet, torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs))


def all_op_names() -> Iterator[str]:
    """`torch.ops` lists only the ops that were looked up."""
    return (schema.name for schema in torch._C._jit_get_all_schemas())


def is_erased(node: Node) -> bool:
    """An erased node keeps its graph."""
    return bool(node._erased)


def rename(node: Node, name: str) -> None:
    """Give a node exactly this name, which FX would alter if it had been used before or hid a builtin."""
    if node.name != name:
        node.name = name
        node.graph._graph_namespace._rename_object(node, name)


def release_name(node: Node) -> None:
    """FX never frees a name, so a rewrite that was only tried would rename later nodes."""
    names = node.graph._graph_namespace
    names._used_names.discard(node.name)
    names._obj_to_name.pop(node, None)
    names._base_count.pop(node.name.rstrip("0123456789").removesuffix("_"), None)


def empty_like(graph: Graph) -> Graph:
    """A graph with the same calling convention, which has a setter but no getter."""
    twin = Graph(tracer_cls=graph._tracer_cls, tracer_extras=graph._tracer_extras)
    twin.set_codegen(copy.copy(graph._codegen))
    return twin


def input_tree(graph: Graph) -> Any:
    """How the module of an export flattens its arguments, which only its code generator knows."""
    return getattr(getattr(graph._codegen, "pytree_info", None), "in_spec", None)


def set_fields(program: torch.export.ExportedProgram, **fields: Any) -> None:
    """Its properties are read-only, and its constructor would validate and copy a half-edited graph."""
    vars(program).update({f"_{name}": value for name, value in fields.items()})


def load_archive(file: Any) -> Any:
    """`torch.export.load` would log the cause of a failure, and raise another error in its place."""
    return _private("torch.export.pt2_archive._package:load_pt2")(file)


def register_quantised_ops() -> None:
    """The ops that PT2E quantisation leaves come with torch, which defines them only on this import."""
    _private("torch.ao.quantization.fx._decomposed:quantized_decomposed_lib")


@contextlib.contextmanager
def stand_in_for_tree_type(name: str) -> Iterator[None]:
    """In the block, read the container class of this name as a tuple that is written back under the name."""

    class StandIn(tuple[Any, ...]):
        context: Any

    def unflatten(items: Any, context: Any) -> StandIn:
        made = StandIn(items)
        made.context = context
        return made

    pytree.register_pytree_node(
        StandIn,
        lambda made: (list(made), made.context),
        unflatten,
        serialized_type_name=name,
        to_dumpable_context=lambda context: context,
        from_dumpable_context=lambda context: context,
        flatten_with_keys_fn=lambda made: ([(pytree.SequenceKey(at), x) for at, x in enumerate(made)], made.context),
    )
    try:
        yield
    finally:  # the real class may be imported later
        del pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[name]
        pytree.treespec_loads.cache_clear()


def has_hooks(module: torch.nn.Module) -> bool:
    """Hooks can be added and removed, but not listed."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_copyable(value: Any) -> bool:
    """Copying a script object that has no state method fails inside C++."""
    return not isinstance(value, torch.ScriptObject) or value._has_method("__getstate__")  # type: ignore[attr-defined]


def share_buffer(owner: torch.nn.Module, borrower: Any, name: str) -> None:
    """`.to()` changes a parameter in place but replaces a buffer, so both modules must read the same slot."""
    if owner is not borrower and name in getattr(owner, "_buffers", ()):
        if not isinstance(borrower._buffers, _Borrowed):
            borrower._buffers = _Borrowed({key: {key: value} for key, value in borrower._buffers.items()})
        borrower._buffers.homes[name] = owner._buffers


def onnx_registry(opset: int) -> Any:
    """The exporter says which ops it knows only by failing on a whole model."""
    return _private("torch.onnx._internal.exporter._registration:ONNXRegistry").from_torchlib(opset)


def inference_backend(compiler: Callable[..., Any]) -> Any:
    """A backend for torch.compile that gets graphs without writes. torch's manual itself gives these two names."""
    aot_autograd = _private("torch._dynamo.backends.common:aot_autograd")
    make_boxed_func = _private("torch._functorch._aot_autograd.utils:make_boxed_func")

    def boxed(graph: Any, _: object) -> Any:
        return make_boxed_func(compiler(graph))

    return aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph.forward), inference_compiler=boxed)


class _Borrowed(MutableMapping[str, Any]):
    """Buffers that live in other modules' tables."""

    def __init__(self, homes: dict[str, Any]) -> None:
        self.homes = homes

    def __getitem__(self, name: str) -> Any:
        return self.homes[name][name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.homes.setdefault(name, {})[name] = value

    def __delitem__(self, name: str) -> None:
        del self.homes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.homes)

    def __len__(self) -> int:
        return len(self.homes)

    def copy(self) -> dict[str, Any]:
        return dict(self)
