"""Split a function into its `GraphDef` and its data.

The data are the tensors and variables that a concrete function captures, and its `Const` nodes:
TensorFlow inlines NumPy arrays, Python numbers and tensors of at most 128 numbers as constants.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import tensorflow as tf

from riemkit.backend._tensorflow._internals import (
    add_function,
    remove_function,
    unregister_gradient,
)
from riemkit.backend._tracing import Trace, digest, pack_arrays
from riemkit.backend._types import Tensor

# XLA must know shapes, axes and permutations when it compiles. So an integer or boolean input stays
# a constant unless it is known to be data: {operation: how many of its first inputs are}.
_DATA_INPUTS = {
    name: count
    for count, names in {
        1: "All Any BroadcastTo Cast ExpandDims Identity LogicalNot OneHot Reshape ScatterNd "
        "Shape Size Slice Squeeze StopGradient StridedSlice Sum Tile Transpose",
        2: "AddV2 Equal FloorDiv FloorMod GatherNd GatherV2 Greater GreaterEqual Less LessEqual "
        "LogicalAnd LogicalOr Maximum Minimum Mul NotEqual ResourceGather Sub TensorScatterAdd "
        "SparseSoftmaxCrossEntropyWithLogits TensorScatterUpdate UnsortedSegmentMax "
        "UnsortedSegmentMin UnsortedSegmentSum",
        3: "Select SelectV2",
    }.items()
    for name in names.split()
}
_SHAPE_QUERIES = {"Rank", "Shape", "ShapeN", "Size"}
_CALLBACKS = {"EagerPyFunc", "PyFunc", "PyFuncStateless"}
# They hold names that differ from one trace to the next, and do not change what a node computes.
_NAME_ATTRIBUTES = "_class", "_gradient_op_type", "_user_specified_name"

_serial_numbers = itertools.count()


def trace(function: Callable[..., Any], *args: Tensor) -> Trace:
    """See `Backend.trace`."""
    signature = [tf.TensorSpec(arg.shape, arg.dtype) for arg in args]
    concrete = tf.function(
        lambda *xs: function(*xs), jit_compile=True, autograph=False
    ).get_concrete_function(*signature)
    graph = concrete.graph.as_graph_def(add_shapes=True)
    bodies = {body.signature.name: body for body in graph.library.function}
    # The gradient of a nested function, condition or loop can use rules that are hidden in it.
    has_rules = bool(bodies) or any("_gradient_op_type" in node.attr for node in graph.node)
    _unregister_rules(graph.node, bodies)
    require_compilable(graph)
    for node in _all_nodes(graph):
        for name in _NAME_ATTRIBUTES:
            node.attr.pop(name, None)

    data = _hoist(concrete, graph)
    packed, unpack = pack_arrays(list(data.values()), tf.constant)
    own = {tensor.ref() for tensor in data.values() if tf.is_tensor(tensor)}
    captured = [array if array.ref() in own else None for array in packed]
    # Stopped, or a tape that is open around the caller would differentiate the compiled code.
    arrays = [
        a if c is None else tf.stop_gradient(c) for a, c in zip(packed, captured, strict=True)
    ]
    inputs = [*data, *(tensor.op.name for tensor in concrete.inputs[: len(args)])]
    outputs = [(tensor.name, tensor.shape) for tensor in concrete.outputs]
    results = tf.nest.map_structure(lambda t: t if t is None else 0, concrete.structured_outputs)
    described = _describe(graph.node, inputs, [name for name, _ in outputs], bodies)
    key = described, repr(results), tuple(map(tf.is_tensor, data.values()))
    detach = functools.partial(_Replay, graph, inputs, outputs, results, unpack)
    return Trace(key, arrays, detach, has_rules, captured)


def require_compilable(graph: Any) -> None:
    """Raise for an operation of a `GraphDef` that XLA lacks or gets wrong."""
    for node in _all_nodes(graph):
        if node.op in _CALLBACKS:
            raise NotImplementedError(f"XLA cannot compile {node.op}, a call to Python.")
        if node.op == "SelfAdjointEigV2" and tf.as_dtype(node.attr["T"].type).is_complex:
            raise NotImplementedError("XLA gives wrong eigenvalues for a complex matrix.")


def _all_nodes(graph: Any) -> Iterable[Any]:
    return itertools.chain(graph.node, *(body.node_def for body in graph.library.function))


def _hoist(concrete: Any, graph: Any) -> dict[str, Any]:
    """Turn the constants of `graph` that are data into placeholders. Returns all data, by name."""
    first = len(concrete.inputs) - len(concrete.captured_inputs)
    captures = zip(concrete.inputs[first:], concrete.captured_inputs, strict=True)
    data = {t.op.name: v for t, v in captures if t.op.type != "Const"}
    static = _static_nodes(concrete.graph, concrete.inputs[:first])
    for node in graph.node:
        if node.op == "Const" and node.name not in static:
            dtype = tf.as_dtype(node.attr["dtype"].type)
            if dtype.is_floating or dtype.is_complex or dtype.is_integer or dtype.is_bool:
                data[node.name] = tf.make_ndarray(node.attr["value"].tensor)
                node.op = "Placeholder"
                del node.attr["value"]
    return data


def _static_nodes(graph: tf.Graph, arguments: list[Tensor]) -> set[str]:
    """The nodes whose values XLA needs, or gains from knowing, when it compiles."""
    pending = []
    varying = {argument.op.name for argument in arguments}  # XLA cannot know these in any case.
    for op in graph.get_operations():
        if op.type not in _SHAPE_QUERIES and any(t.op.name in varying for t in op.inputs):
            varying.add(op.name)
        for position, tensor in enumerate(op.inputs):
            is_discrete = tensor.dtype.is_integer or tensor.dtype.is_bool
            is_option = is_discrete and position >= _DATA_INPUTS.get(op.type, 0)
            is_exponent = op.type == "Pow" and position == 1 and tensor.shape.rank == 0
            if is_option or is_exponent or op.type in ("Range", "LinSpace"):
                pending.append(tensor.op)
    static = set()
    while pending:
        op = pending.pop()
        if not (op.name in static or op.name in varying or op.type in _SHAPE_QUERIES):
            static.add(op.name)
            pending.extend(tensor.op for tensor in op.inputs)
    return static


def _describe(
    nodes: Iterable[Any], inputs: list[str], outputs: list[str], bodies: dict[str, Any]
) -> Hashable:
    """A graph as a hashable value, with numbers for its names, which differ between traces."""
    names = dict.fromkeys([*inputs, *(node.name for node in nodes)])
    numbers = {name: number for number, name in enumerate(names)}

    def edge(text: str) -> Hashable:
        name, _, port = text.lstrip("^").partition(":")
        return text.startswith("^"), numbers[name], port

    def function(name: str) -> Hashable:
        body = bodies[name]
        arguments, results = body.signature.input_arg, body.signature.output_arg
        returned = [*(body.ret[r.name] for r in results), *sorted(body.control_ret.values())]
        described = _describe(body.node_def, [a.name for a in arguments], returned, bodies)
        return tuple(a.type for a in arguments), described

    def attribute(value: Any) -> Hashable:
        if called := _functions_in(value):
            return tuple(function(f.name) for f in called)
        serialized = value.SerializeToString(deterministic=True)
        return digest(serialized) if value.HasField("tensor") else serialized

    described = [
        (
            numbers[node.name],
            function(node.op) if node.op in bodies else node.op,
            node.device,
            tuple(map(edge, node.input)),
            tuple((name, attribute(node.attr[name])) for name in sorted(node.attr)),
        )
        for node in nodes
    ]
    return len(inputs), tuple(described), tuple(map(edge, outputs))


def _functions_in(attribute: Any) -> list[Any]:
    return [attribute.func] if attribute.HasField("func") else list(attribute.list.func)


def _unregister_rules(nodes: Iterable[Any], bodies: dict[str, Any]) -> None:
    """Free the trace: `tf.custom_gradient` enters each use in a registry that is never emptied."""
    for node in nodes:
        if "_gradient_op_type" in node.attr:
            name = node.attr["_gradient_op_type"].s.decode()
            if name.startswith("CustomGradient-"):
                unregister_gradient(name)
        # A nested tf.function outlives this trace, and still needs its rules.
        elif node.op.endswith(("If", "Case", "While")):
            for value in node.attr.values():
                for called in _functions_in(value):
                    _unregister_rules(bodies[called.name].node_def, bodies)


class _Replay:
    """The `Binder` of a graph, which imports it into the graph that is being traced."""

    def __init__(
        self,
        graph: Any,
        inputs: list[str],
        outputs: list[tuple[str, tf.TensorShape]],
        results: Any,
        unpack: Callable[..., list[Tensor]],
    ) -> None:
        self._inputs, self._outputs, self._results, self._unpack = inputs, outputs, results, unpack
        self._graph = tf.compat.v1.GraphDef(versions=graph.versions, library=graph.library)
        given = set(inputs)
        self._graph.node.extend(node for node in graph.node if node.name not in given)
        self._used = {edge.lstrip("^") for node in self._graph.node for edge in node.input}
        # The runtime forgets a function when the trace that defined it is freed, so these are
        # registered again under names of their own.
        suffix = f"_riemkit_{next(_serial_numbers)}"
        bodies = self._graph.library.function
        names = {body.signature.name for body in bodies}
        for node in itertools.chain(self._graph.node, *(body.node_def for body in bodies)):
            node.op += suffix if node.op in names else ""
            for value in node.attr.values():
                for called in _functions_in(value):
                    called.name += suffix
        for body in bodies:
            body.signature.name += suffix
            add_function(body)
            weakref.finalize(self, remove_function, body.signature.name).atexit = False

    def __call__(self, arrays: list[Tensor]) -> Callable[..., Any]:
        data = self._unpack(arrays)

        def function(*xs: Tensor) -> Any:
            # The identity brings a tensor of an outer graph into this one.
            pairs = zip(self._inputs, (*data, *xs), strict=True)
            given = {name: tf.identity(value) for name, value in pairs if name in self._used}
            names, shapes = zip(*self._outputs, strict=True)
            found = tf.graph_util.import_graph_def(self._graph, given, list(names))
            values = map(tf.ensure_shape, found, shapes)
            return tf.nest.map_structure(lambda t: t if t is None else next(values), self._results)

        return function
