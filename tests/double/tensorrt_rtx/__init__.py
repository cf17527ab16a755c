"""The double as TensorRT-RTX, whose contexts can share a runtime cache."""

import enum

from tensorrt import *  # noqa: F403
from tensorrt import __version__  # noqa: F401

DynamicShapesKernelSpecializationStrategy = enum.Enum("DynamicShapesKernelSpecializationStrategy", "LAZY EAGER NONE")
BuilderFlag = enum.Enum("BuilderFlag", "TF32 REFIT SPARSE_WEIGHTS STRIP_PLAN VERSION_COMPATIBLE WEIGHT_STREAMING")
ComputeCapability = enum.Enum("ComputeCapability", "CURRENT")
