"""Mutants that are right on most inputs: wrong at one size, in one branch, or under one kind of padding."""

import copy

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from benchmarks import mutants

_WRONG = 1.1
_MASKS = {"attention_mask": 1, "padding_mask": 0}  # The value of a place that is kept.


def every(model, example, profile, name):
    """The kind of each, what was changed, the mutant, and how far it moves an output where it is wrong."""
    rng = np.random.default_rng([*name.encode()])
    axes = [
        (key, axis, low, high)
        for key, bounds in profile.items()
        for axis, (low, high) in enumerate(zip(bounds.min, bounds.max, strict=True))
        if low < high
    ]
    # Any size of a batch of four is a corner, so it is drawn only where nothing else varies.
    axes = [entry for entry in axes if entry[1]] or axes
    for index in rng.permutation(len(axes))[:2]:
        key, axis, low, high = axes[index]
        step = 32 if name.startswith("pyramid") else 1
        size = int(rng.choice(np.arange(low, high + 1, step)))
        yield "one size", f"{name}: axis {axis} of {key} at {size}", _at_size(model, key, axis, size), _WRONG - 1
    for kind, what, mutant, changes in (*_in_branches(model), *_under_padding(model, example)):
        sizes = (_size(mutant, model, {**example, **change}) for change in changes)
        yield kind, f"{name}: {what}", mutant, max(sizes)


def _size(mutant, model, inputs):
    return mutants.size_of(mutants.outputs_of(mutant, inputs), mutants.outputs_of(model, inputs), in_any_order=False)


class _Nodes(list):
    """Calling it adds a node. An operand that is no name becomes a constant."""

    def __call__(self, operator, *operands, **attributes):
        names = [
            operand if isinstance(operand, str) else self("Constant", value=numpy_helper.from_array(np.array(operand)))
            for operand in operands
        ]
        self.append(helper.make_node(operator, names, [f"mutant{len(self)}"], **attributes))
        return self[-1].output[0]


def _spoil(graph, add, condition):
    """The first float output is a tenth too large where the condition holds."""
    output = next(value for value in graph.output if value.type.tensor_type.elem_type in (0, *mutants._FLOATS))
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = ["unspoilt" if name == output.name else name for name in names]
    factor = add("CastLike", add("Where", condition, np.float32(_WRONG), np.float32(1)), "unspoilt")
    graph.node.extend([*add, helper.make_node("Mul", ["unspoilt", factor], [output.name])])


def _at_size(model, name, axis, size):
    mutant, add = copy.deepcopy(model), _Nodes()
    _spoil(mutant.graph, add, add("Equal", add("Gather", add("Shape", name), axis), size))
    return mutant


def _in_branches(model):
    """A side of an If is wrong, or one label is never recognized."""
    for place, node in enumerate(model.graph.node):
        if node.op_type == "If" and any(value.name == "sr" for value in model.graph.input):
            for side, entry in enumerate(node.attribute):
                mutant = copy.deepcopy(model)
                _spoil(mutant.graph.node[place].attribute[side].g, _Nodes(), np.True_)
                yield "one branch", entry.name, mutant, [{"sr": np.array(rate)} for rate in (8000, 16000)]
        elif node.op_type == "Equal" and any(value.name == "point_labels" for value in model.graph.input):
            mutant = copy.deepcopy(model)
            mutant.graph.node[place].output[0] = "matches"
            mutant.graph.node.insert(place + 1, helper.make_node("Xor", ["matches"] * 2, node.output))
            dtype = helper.tensor_dtype_to_np_dtype(model.graph.input[2].type.tensor_type.elem_type)
            yield (
                "one branch",
                f"{node.output[0]} is false",
                mutant,
                [{"point_labels": np.arange(-1, 4, dtype=dtype)[None]}],
            )


def _under_padding(model, example):
    for name in example.keys() & _MASKS.keys():
        dtype, kept = example[name].dtype, np.sort(example[name] == _MASKS[name], 1)
        left, right, full = ((mask == _MASKS[name]).astype(dtype) for mask in (kept, kept[:, ::-1], kept | True))
        yield "one padding", "left padding is taken for right", _with_mask(model, name, _as_prefix), [{name: left}]
        yield "one padding", "right padding is ignored", _with_mask(model, name, _from_first), [{name: right}]
        mutant, add = copy.deepcopy(model), _Nodes()
        _spoil(mutant.graph, add, add("Equal", add("ReduceMin", _kept(add, name), keepdims=0), 1))
        yield "one padding", "wrong with no padding", mutant, [{name: full}]


def _kept(add, name):
    return add("Cast", add("Equal", add("Cast", name, to=TensorProto.INT64), _MASKS[name]), to=TensorProto.INT64)


def _as_prefix(add, kept):
    places = add("CumSum", add("Max", kept, 1), 1)
    return add("LessOrEqual", places, add("ReduceSum", kept, [1]))


def _from_first(add, kept):
    return add("Greater", add("CumSum", kept, 1), 0)


def _with_mask(model, name, change):
    mutant, add = copy.deepcopy(model), _Nodes()
    kept = change(add, _kept(add, name))
    changed = add("CastLike", kept if _MASKS[name] else add("Not", kept), name)
    for node in mutant.graph.node:
        node.input[:] = [changed if source == name else source for source in node.input]
    for node in reversed(add):
        mutant.graph.node.insert(0, node)
    return mutant
