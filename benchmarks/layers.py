"""Whether `trtcheck layers` puts a single-node mutant in the right layer, and blames none of an honest model.

    python -m benchmarks.layers twins DIR [--jobs 2] [NAME ...]          # needs a GPU
    python -m benchmarks.layers candidates DIR [--jobs 2] [NAME ...]

DIR has the TorchScript files of `benchmarks.architectures export`. `twins` builds each mutant with TensorRT and holds it
against the unchanged file, as if TensorRT had made the mistake. `candidates` holds it against the float32 model on the CPU.
"""

import argparse
import itertools
import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from benchmarks import mutants
from benchmarks.architectures import profiles_of
from benchmarks.running import in_parallel
from tests.narrowing import narrowed
from trtcheck.config.profiles import ranges
from trtcheck.config.settings import Settings, Target
from trtcheck.core import Call, Case, EnginePrecision
from trtcheck.layers.compare import source_against_reference, twin_against_source
from trtcheck.runtimes.tensorrt.builder import build_plan
from trtcheck.session.runner import Runner

# A mutant counts if it moves its own node's result by more than this, and an output by more than 1%.
LEAST = {"fp32": 0.02, "fp16": 0.02, "int8": 0.04}
PLAN = (None, "weight", "weight", "residual", "index", "attribute")


def quantized(model, example, *, for_tensorrt):
    """ONNX Runtime's static Q/DQ: with its defaults, or as TensorRT-RTX takes it, which has no INT8 convolution."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(calls, None)

    calls, options = iter([example]), {}
    if for_tensorrt:
        operators = ["MatMul", "Gemm"]
        extra = {"ActivationSymmetric": True, "QuantizeBias": False, "AddQDQPairToWeight": True}
        extra["OpTypesToExcludeOutputQuantization"] = operators
        options = {"op_types_to_quantize": operators, "extra_options": extra}
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(model, path := Path(scratch, "net.onnx"))
        options.setdefault("op_types_to_quantize", mutants.PRODUCTS)
        quantization.quantize_static(path, path, Reader(), per_channel=True, **options)
        return onnx.load(path)


def changed_nodes(model, mutant):
    """The first nodes on the data's way that differ, or that read a constant which does."""
    before = {part.SerializeToString() for part in (*model.graph.node, *model.graph.initializer)}
    changed = {tensor.name for tensor in mutant.graph.initializer if tensor.SerializeToString() not in before}
    data, names, found = {value.name for value in model.graph.input}, {node.name for node in model.graph.node}, []
    for node in mutant.graph.node:
        if node.op_type != "Shape" and data.intersection(node.input):
            data.update(node.output)
        if node.SerializeToString() not in before or changed.intersection(node.input):
            if node.output[0] in data and node.name in names:
                found.append(node)
            else:
                changed.update(node.output)
    return found


def large_mutant(model, example, kind, seed, least):
    def results(graph, node):
        graph = onnx.ModelProto.FromString(graph.SerializeToString())
        graph.graph.output.add(name=node.output[0])
        return mutants.outputs_of(graph, example)

    for attempt in range(12):
        made = mutants.mutate(model, kind, [*seed, attempt])
        if not made or not (nodes := changed_nodes(model, made[0])):
            return None
        got, wanted = results(made[0], nodes[0]), results(model, nodes[0])
        if got and [array.shape for array in got] == [array.shape for array in wanted]:
            parts = (slice(-1, None), slice(-1))
            own, final = (mutants.size_of(got[part], wanted[part], in_any_order=False) for part in parts)
            if own > least and final > 0.01:
                return made[0], f"{kind} {made[1]}, {own:.1%}", {node.name for node in nodes}
    return None


def try_mutant(step, folder, name, precision, number):
    """The honest model has the number 0."""
    logging.disable(logging.WARNING)
    is_twin = step == "twins"
    home = folder / f"{name}-script-{'fp16' if is_twin and precision == 'fp16' else 'fp32'}"
    model, example = onnx.load(home / "net.onnx"), dict(np.load(home / "example.npz"))
    if is_twin and precision == "int8":
        model = quantized(model, example, for_tensorrt=True)
    made = model, "", set()
    if number and not (made := large_mutant(model, example, PLAN[number], [number, *name.encode()], LEAST[precision])):
        return None
    changed, what, nodes = made
    if not is_twin and precision != "fp32":
        changed = (
            narrowed(changed, "float16") if precision == "fp16" else quantized(changed, example, for_tensorrt=False)
        )

    with tempfile.TemporaryDirectory() as scratch:
        original, subject, twin = (Path(scratch, file) for file in ("net.onnx", "changed.onnx", "twin.engine"))
        onnx.save(model, original)
        onnx.save(changed, subject)
        call, start = Call(Case(0), example), time.perf_counter()
        if is_twin:
            twin.write_bytes(build_plan(subject, profiles_of(home), as_twin=True))
            with Runner(Target(name, twin)) as runner:
                told = EnginePrecision(precision.replace("fp32", "tf32"))
                comparison = twin_against_source(runner, original, told, [call])[0]
        else:
            with Runner(Target(name, subject, original, Settings(profiles=ranges(profiles_of(home))))) as runner:
                comparison = source_against_reference(runner, subject, call)[0]
    wrong = comparison.wrong
    return {
        "model": name,
        "precision": precision,
        "what": what,
        "is_right": bool(wrong and nodes.intersection(wrong[0].nodes)) if what else not wrong,
        "blamed": [f"{layer.label} with {len(layer.nodes)} nodes: {layer.fault}" for layer in wrong],
        "others": sum(nodes.isdisjoint(layer.nodes) for layer in wrong),
        "nodes": len(wrong[0].nodes) if wrong else 0,
        "matched": len(comparison.layers) / comparison.offered,
        "seconds": time.perf_counter() - start,
    }


def show(rows):
    print("| | Mutants placed | With another layer blamed too | Honest models with none blamed |\n|---|---|---|---|")
    for precision in LEAST:
        honest, changed = (
            [row for row in rows if row["precision"] == precision and bool(row["what"]) == is_mutant]
            for is_mutant in (False, True)
        )
        placed, clean = (f"{sum(row['is_right'] for row in part)} of {len(part)}" for part in (changed, honest))
        print(f"| {precision.upper()} | {placed} | {sum(bool(row['others']) for row in changed)} | {clean} |")
    sizes = [row["nodes"] for row in rows if row["what"] and row["is_right"]]
    shares = [row["matched"] for row in rows if not row["what"]]
    print(f"{len({row['model'] for row in rows})} architectures. Nodes in the blamed layer: median {np.median(sizes)}, at most {max(sizes)}.")  # fmt: skip
    print(f"Tensors matched: {min(shares):.0%} to {max(shares):.0%}, median {np.median(shares):.0%}.")
    print(f"Seconds: median {np.median([row['seconds'] for row in rows]):.1f}.")
    for row in rows:
        if not row["is_right"] or row["others"] or row["nodes"] > 60:
            title = "placed" if row["is_right"] else "wrong"
            print(f"{title}: {row['model']} {row['precision']}, {row['what'] or 'honest'}: {row['blamed'][:2]}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("step", choices=("twins", "candidates"))
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("names", nargs="+", help="each may name its precisions, as in bert:fp16,int8")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_intermixed_args()
    jobs = []
    for name, _, precisions in (text.partition(":") for text in args.names):
        wanted = precisions.split(",") if precisions else LEAST
        jobs += itertools.product([args.step], [args.folder], [name], wanted, range(len(PLAN)))
    show([row for row in in_parallel(try_mutant, jobs, args.jobs) if row])


if __name__ == "__main__":
    main()
