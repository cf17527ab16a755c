"""Whether ONNX Runtime's CUDA provider computes, and why not. It is listed on machines where it cannot start."""

import contextlib
import functools
import io
import re
import warnings
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtcheck.core import LoadError, RunError
from trtcheck.runtimes import ort
from trtcheck.runtimes.device import open_gpu
from trtcheck.runtimes.ort import onnxruntime

_PROBE = '<ir_version: 8, opset_import: ["": 17]> probe (float[1,1,2,2] x) => (float[1,1,1,1] y) { y = Conv(x, x) }'
_LIBRARIES = "Run `pip install 'onnxruntime-gpu[cuda,cudnn]'`, or add their folder to LD_LIBRARY_PATH."


@functools.cache
def problem() -> str | None:
    if ort.CUDA not in onnxruntime.get_available_providers():
        return "this ONNX Runtime has none. Install onnxruntime-gpu in its place."
    try:
        driver = open_gpu(0).cuda_major
    except LoadError as error:
        return error.summary
    wanted = str(getattr(onnxruntime, "cuda_version", "")).partition(".")[0]
    built = f"ONNX Runtime {onnxruntime.__version__} is built for CUDA {wanted}"
    if wanted.isdigit() and int(wanted) > driver:
        return (
            f"{built}, and the driver has CUDA {driver}. Update the driver, or "
            "run `pip install 'onnxruntime-gpu[cuda,cudnn]<1.27'`, which is for CUDA 12."
        )
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if hasattr(onnxruntime, "preload_dlls"):  # From 1.21. It finds the libraries that pip has installed.
            onnxruntime.preload_dlls()
        failure = _probe()
    missing = re.findall(r"Failed to load (\S+):", printed.getvalue())
    if failure and missing:
        return f"{built}, and finds no {', '.join(missing)}. {_LIBRARIES}"
    return failure


def _probe() -> str | None:
    onnxruntime.set_default_logger_severity(ort.FATAL_ONLY)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            session = ort.Inference(ir.from_onnx_text(_PROBE), Path("a convolution"), provider=ort.CUDA)
        if session.provider != ort.CUDA:
            return f"it does not start, most often for want of CUDA's or cuDNN's libraries. {_LIBRARIES}"
        result = session.run({"x": np.ones((1, 1, 2, 2), np.float32)})["y"].item()
    except (LoadError, RunError) as error:
        return f"it fails on {error.summary}"
    return None if result == 4 else "it gets a convolution wrong."
