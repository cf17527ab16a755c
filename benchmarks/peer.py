"""Polygraphy as a process of its own, at its fastest: no torch, no logging, the CUDA provider and its quickest metric.

    python benchmarks/peer.py ENGINE ONNX SHAPES.json

It imports nothing of trtcheck.
"""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

CUDA = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC", "arena_extend_strategy": "kSameAsRequested"}


def main(engine, model, shapes):
    sys.modules["torch"] = None
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(not find_spec("tensorrt")))
    import numpy as np
    import onnxruntime
    from polygraphy.backend.onnxrt import OnnxrtRunner
    from polygraphy.backend.trt import EngineFromBytes, TrtRunner
    from polygraphy.comparator import Comparator, CosineSimilarityCompareFunc
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(model, providers=[("CUDAExecutionProvider", CUDA)])
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    rng = np.random.default_rng(0)

    def make(name, shape):
        if "mask" in name or "ids" in name:
            return np.ones(shape, np.int64) if "mask" in name else rng.integers(0, 1000, shape)
        return rng.standard_normal(shape, np.float32)

    cases = json.loads(Path(shapes).read_text())
    feeds = ({name: make(name, shape) for name, shape in case.items()} for case in cases)
    results = Comparator.run(
        [TrtRunner(EngineFromBytes(Path(engine).read_bytes())), OnnxrtRunner(session)], feeds, streaming=True
    )
    print(bool(Comparator.compare_accuracy(results, compare_func=CosineSimilarityCompareFunc())))


if __name__ == "__main__":
    main(*sys.argv[1:])
