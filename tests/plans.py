"""Writing plans, for the double or with real TensorRT."""

import json
import tempfile
from pathlib import Path

from trtcheck.core import Bounds


def bounds(low, opt=None, high=None):
    return Bounds(tuple(low), tuple(low if opt is None else opt), tuple(low if high is None else high))


def double_plan(model, profiles=(), **header):
    ranges = [{name: vars(limits) for name, limits in profile.items()} for profile in profiles]
    body = json.dumps({"profiles": ranges, **header}).encode() + b"\0" + model.SerializeToString()
    return b"DBLE" + (12 + len(body)).to_bytes(8, "little") + body


def real_plan(model, profiles=(), formats=None, detailed=False, weights=None):
    """`weights` is "refittable", "stripped" by the builder, "excluded" on saving, or "refitted" after stripping."""
    from trtcheck.runtimes.tensorrt.builder import build_plan
    from trtcheck.runtimes.tensorrt.library import library

    trt, flags = library().trt, {"--profilingVerbosity": "detailed"} if detailed else {}
    flags |= {"--stripAllWeights" if weights in ("stripped", "refitted") else "--refit": ""} if weights else {}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(model.SerializeToString())
        layouts = {name: [layout] for name, layout in (formats or {}).items()}
        plan = build_plan(path, profiles, flags=flags, layouts=layouts)
    if weights not in ("excluded", "refitted"):
        return plan
    runtime = trt.Runtime(library().logger)
    engine = runtime.deserialize_cuda_engine(plan)
    saving = engine.create_serialization_config()
    if weights == "refitted":
        refitter = trt.Refitter(engine, library().logger)
        reader = trt.OnnxParserRefitter(refitter, library().logger)
        assert reader.refit_from_bytes(model.SerializeToString()) and refitter.refit_cuda_engine()
        saving.clear_flag(trt.SerializationFlag.EXCLUDE_WEIGHTS)
    else:
        saving.set_flag(trt.SerializationFlag.EXCLUDE_WEIGHTS)
    return bytes(engine.serialize_with_config(saving))
