"""A torch.export program or a torch module as the reference, in float32.

It runs on the CPU: on a GPU an index that is out of range would end the engine's CUDA context too.
"""

import contextlib
import copy
import functools
import importlib
import inspect
import logging.handlers
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_unflatten

from trtcheck.config.settings import Settings
from trtcheck.core import (
    HALVES,
    QUANTIZED,
    Arithmetic,
    Array,
    EnginePrecision,
    InputFact,
    LoadError,
    Profile,
    RunError,
    Signature,
    Tensors,
    extensions,
    files,
    nearby,
)
from trtcheck.core.facts import guess
from trtcheck.judge.tolerance import Variants
from trtcheck.references.opaque import OpaqueReference, Results, Shaken
from trtcheck.references.torch_rounding import HALF_TYPES, Rounding, Widened, place_of, plain_kernels

# torch.export gives a dimension's least size as 2, and still takes 0 and 1.
_ASSUMED_LEAST = 2


class TorchReference(OpaqueReference):
    def __init__(self, path: Path, settings: Settings, like: Profile, model: Any) -> None:
        super().__init__(path, settings, like)
        self.runtime = f"torch {torch.__version__}, CPU"
        self._arrange: Callable[[dict[str, Tensor]], Any]
        """It gives the positional and the keyword arguments for these inputs."""
        if model is None:
            files.require_content(path)
        with extensions.blaming(f"Loading {nearby(path)}", LoadError):
            model = _load(path) if model is None else model
            if isinstance(model, ExportedProgram):
                self.module = _copy_of(self._take_program(move_to_device_pass(model, "cpu"), like))
            else:
                self.module = self._take_module(_copy_of(model))
        halves = {HALF_TYPES[weight.dtype] for weight in self.module.parameters() if weight.dtype in HALF_TYPES}
        self.arithmetic = Arithmetic(precisions=frozenset(halves))
        self.module.float()
        self.input_facts = self._facts(like)

    def compute(self, inputs: dict[str, Array]) -> Results:
        args, kwargs = self._arrange({name: torch.from_numpy(value) for name, value in inputs.items()})
        with extensions.blaming(nearby(self.path), RunError), torch.no_grad(), plain_kernels(), Widened():  # type: ignore[no-untyped-call,unused-ignore]
            results = self.module(*args, **kwargs)
        if isinstance(results, Mapping) and set(self.signature.outputs) <= set(results):
            return results
        return [leaf for leaf in tree_leaves(results) if isinstance(leaf, Tensor)]

    def variants(self, precision: EnginePrecision) -> Variants:
        return Shaken(self, precision) if precision.name in QUANTIZED else _Rounded(self, precision)

    def _take_module(self, module: Any) -> Any:
        """The engine's inputs are its arguments, by name if it has their names."""
        names = list(self.signature.inputs)
        is_named = set(names) <= set(inspect.signature(module.forward).parameters)
        self._arrange = lambda inputs: ((), inputs) if is_named else ([inputs[name] for name in names], {})
        return module.cpu().eval()

    def _take_program(self, program: ExportedProgram, like: Profile) -> Any:
        """Torch-TensorRT names inputs after the placeholders. Those with other names are matched in order."""
        for node in program.graph.nodes:
            if _is_training(node):
                raise LoadError(
                    f"{self.path}: its {node.name} was exported in training mode. Call .eval(), and export it again."
                )
        examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
        specs = (spec for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT")
        slots = {spec.arg.name: examples[spec.arg.name] for spec in specs}
        own = [name for name, value in slots.items() if isinstance(value, Tensor)]
        ours = self.signature.inputs
        if len(own) != len(ours):
            raise LoadError(
                f"{self.path} takes {', '.join(own)}, but the engine takes {', '.join(ours)}. "
                "Name the program that the engine was built from."
            )
        others = iter(name for name in ours if name not in own)
        sources = {name: name if name in ours else next(others) for name in own}

        def arrange(inputs: Mapping[str, Tensor]) -> Any:
            flat = [inputs[sources[name]] if name in sources else value for name, value in slots.items()]
            return tree_unflatten(flat, program.call_spec.in_spec)

        self._arrange = arrange
        self._take_shapes({sources[name]: slots[name].shape for name in own}, program.range_constraints, like)
        return program.module()

    def _take_shapes(self, shapes: Mapping[str, Any], limits: Any, like: Profile) -> None:
        inputs = dict(self.signature.inputs)
        ranges = {}
        for name, shape in shapes.items():
            bounds = like.bounds[name]
            is_comparable = len(shape) == len(bounds.min) and not inputs[name].is_shape
            sizes, names = [], []
            for axis, size in enumerate(shape):
                is_open = is_symbolic = isinstance(size, torch.SymInt) and size.node.expr.free_symbols
                taken = _sizes(size.node.expr, limits) if is_symbolic else range(int(size), int(size) + 1)
                if is_comparable:
                    ranges[name, axis] = taken
                    # A size that the program fixes, and the profile takes among others, is no disagreement.
                    is_open = len(taken) > 1 or bounds.min[axis] <= taken.start <= bounds.max[axis]
                sizes.append(-1 if is_open else taken.start)
                names.append(str(size.node.expr) if is_symbolic else "")
            inputs[name] = replace(inputs[name], shape=tuple(sizes), dim_names=tuple(names))
        self.signature = Signature(inputs, self.signature.outputs)
        self.ranges = ranges

    def _facts(self, like: Profile) -> dict[str, InputFact]:
        """Names tell most. One call shows which inputs are looked up in a table."""
        specs = like.signature.inputs
        facts = {name: fact for name, spec in specs.items() if (fact := guess(spec))}
        if any(spec.is_shape for spec in specs.values()) or all(spec.numpy.kind != "i" for spec in specs.values()):
            return facts
        masks = {name for name, fact in facts.items() if fact.mask}
        inputs = {
            name: np.full(like.bounds[name].opt, name in masks, spec.numpy if spec.numpy.kind in "biu" else np.float32)
            for name, spec in specs.items()
        }
        lookups = _Lookups({value.ctypes.data: name for name, value in inputs.items() if value.size})
        with contextlib.suppress(RunError), lookups:
            self.compute(inputs)
        for name, rows in lookups.rows.items():
            if name not in masks:
                kind = "positions" if name in facts and facts[name].kind == "positions" else "values"
                facts[name] = InputFact(f"indexes a table of {rows} rows", kind, range=(0, rows - 1))
        return facts


def _copy_of(model: torch.nn.Module) -> torch.nn.Module:
    """The user's own stays as it is. What its modules merely refer to is shared, since it may allow no copy."""
    owned = (torch.nn.Module, dict, list, tuple, set, MethodType, functools.partial, torch.fx.Graph)
    values = (value for module in model.modules() for value in vars(module).values())
    return copy.deepcopy(model, {id(value): value for value in values if not isinstance(value, owned)})


def _load(path: Path) -> Any:
    """torch only logs why it cannot. Mostly that is the type of an output, whose module has to be imported."""
    logger = logging.getLogger("torch.export")
    handler = logging.handlers.BufferingHandler(sys.maxsize)
    logger.addHandler(handler)
    try:
        return torch.export.load(path)
    except Exception as error:
        cause = next((record.exc_info[1] for record in handler.buffer if record.exc_info), None) or error
        while cause.__cause__:
            cause = cause.__cause__
    finally:
        logger.removeHandler(handler)
    match = re.search(r"([\w.]+)\.\w+ in pytree is not registered", str(cause))
    if not match or match[1] in sys.modules:
        raise LoadError(
            f"{path}: torch {torch.__version__} cannot load it: {cause}", "Export it again with this torch."
        )
    importlib.import_module(match[1])
    return _load(path)


def _is_training(node: Any) -> bool:
    """Tells whether it is dropout that drops, or a batch norm that ignores its statistics."""
    schema = getattr(node.target, "_schema", None)
    given = dict(zip((argument.name for argument in schema.arguments), node.args, strict=False)) if schema else {}
    matters = ("dropout" in node.name and given.get("p")) or given.get("running_mean") is not None
    return bool(matters and (given.get("train") or given.get("training")))


def _sizes(size: Any, limits: Any) -> range:
    """A dimension is a symbol times a whole number, plus another."""
    symbol, *others = size.free_symbols
    slope = size.diff(symbol)
    if others or symbol not in limits or not slope.is_Integer or slope < 1:
        return range(sys.maxsize)
    step = int(slope)
    low, high = limits[symbol].lower, limits[symbol].upper
    first = int(size.subs(symbol, 0 if low <= _ASSUMED_LEAST else low))
    end = int(size.subs(symbol, high)) + 1 if high < sys.maxsize else sys.maxsize
    return range(first if first >= 0 else first % step, end, step)


class _Lookups(TorchDispatchMode):
    def __init__(self, origins: dict[int, str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self._origins = origins
        self._kept: list[Tensor] = []
        """The copies are kept, so that no other tensor gets their place."""
        self.rows: dict[str, int] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        result = operator(*args, **kwargs or {})
        if name in ("_to_copy", "clone") and (origin := self._origins.get(place_of(args[0]))):
            self._origins[place_of(result)] = origin
            self._kept.append(result)
        elif "embedding" in name and (origin := self._origins.get(place_of(args[1]))):
            self.rows[origin] = min(len(args[0]), self.rows.get(origin, sys.maxsize))
        return result


class _Rounded(Shaken):
    tells_overflow = True
    _source: TorchReference

    def rounded(self, inputs: Tensors, *, overflow: bool = False) -> Tensors | None:
        return self._run(inputs, overflow=overflow)

    def probe(self, inputs: Tensors, *, salt: int, gain: float, overflow: bool = False) -> Tensors | None:
        return self._run(inputs, salt=salt, gain=gain, overflow=overflow)

    def _run(self, inputs: Tensors, **controls: Any) -> Tensors | None:
        mode = Rounding(self.precision.floats, exact=self._source.module.buffers(), **controls)
        given = dict(inputs)
        for name, value in inputs.items():
            if self.precision.floats in HALVES and value.dtype == np.float32:
                given[name] = mode.rounded(torch.from_numpy(value.copy())).numpy()
        try:
            with mode.applied():
                return self._source.run(given)
        except RunError as error:
            self.problem = f"the rounded run fails: {error.summary}"
            return None
