"""The double's builder. Its plans round and overflow in float16 as a GPU does, and list their settings as `built`.

A node's doc_string plants a fault of the builder. "factor: EXPRESSION" multiplies the node's result, and can read `marked`,
the tensors that are kept apart, `level`, `profiles` and `half`. "fault: CODE" becomes the plan's `fault`.
"""

import enum
import json
import os
import sys
from types import SimpleNamespace

import onnx

from . import network as graphs

NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")
MemoryPoolType = enum.Enum("MemoryPoolType", "WORKSPACE TACTIC_SHARED_MEMORY")
TensorFormat = enum.IntEnum("TensorFormat", "LINEAR CHW2 HWC8 CHW4 CHW16 CHW32 DHWC8 CDHW32 HWC", start=0)


class Network:
    def __init__(self, flags):
        self.is_typed, self.model, self.inputs, self.outputs = bool(flags), None, [], []
        self.get_input, self.get_output = self.inputs.__getitem__, self.outputs.__getitem__
        self.marked, self.is_twin = set(), False

    def get_layer(self, index):
        names = self.model.graph.node[index].output
        return SimpleNamespace(num_outputs=len(names), get_output=lambda slot: SimpleNamespace(name=names[slot]))

    def mark_debug(self, tensor):
        self.marked.add(tensor.name)
        return True

    if os.environ.get("DOUBLE_VERSION", "10.16") >= "10.12":

        def mark_unfused_tensors_as_debug_tensors(self):
            self.is_twin = True
            return True

    num_layers = property(lambda self: len(self.model.graph.node))
    num_inputs = property(lambda self: len(self.inputs))
    num_outputs = property(lambda self: len(self.outputs))


class OnnxParser:
    num_errors = 0

    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, model):
        network = self._network
        network.model = onnx.load(model)
        graph = graphs.Network(network.model)
        for tensors, given in ((network.inputs, graph.inputs), (network.outputs, graph.outputs)):
            tensors += [
                SimpleNamespace(name=name, is_shape_tensor=given[name].is_shape, allowed_formats=1) for name in given
            ]
        return True


class Profile(dict):
    def set_shape(self, input, min, opt, max):
        self[input] = {"min": min, "opt": opt, "max": max}

    set_shape_input = set_shape


class Config:
    __slots__ = ("avg_timing_iterations", "builder_optimization_level", "flags", "hardware_compatibility_level", "max_aux_streams", "num_compute_capabilities", "pools", "profiles", "profiling_verbosity")  # fmt: skip

    def __init__(self):
        self.flags, self.pools, self.profiles = {"TF32"}, {}, []

    def set_flag(self, flag):
        self.flags.add(flag.name)

    def clear_flag(self, flag):
        self.flags.discard(flag.name)

    def set_memory_pool_limit(self, pool, pool_size):
        self.pools[pool.name] = pool_size

    def set_compute_capability(self, compute_capability, index):
        pass

    def add_optimization_profile(self, profile):
        self.profiles.append(profile)


def plant(model, header, **scope):
    graph = onnx.shape_inference.infer_shapes(model).graph
    kinds = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    for place, node in reversed(list(enumerate(model.graph.node))):
        how, _, code = node.doc_string.partition(": ")
        if how == "fault":
            header["fault"] = code
        elif how == "factor":
            result, kind = node.output[0], kinds[node.output[0]]
            factor = eval(code, {**scope, "profiles": header["profiles"], "half": kind in graphs.HALVES})
            node.name, node.output[0] = node.name or f"node_of_{result}", f"{result}~right"
            model.graph.initializer.append(onnx.helper.make_tensor(f"{result}~factor", kind, [], [factor]))
            wrong = onnx.helper.make_node("Mul", [node.output[0], f"{result}~factor"], [result], f"{result}~wrong")
            model.graph.node.insert(place + 1, wrong)


class Builder:
    def __init__(self, logger):
        self.create_network, self.create_builder_config, self.create_optimization_profile = Network, Config, Profile

    def build_serialized_network(self, network, config):
        lowered = config.flags & {"FP16", "BF16", "INT8"}
        assert network.is_typed != bool(lowered)
        model = graphs.narrowed(network.model, "float16") if "FP16" in lowered else network.model
        built = {name: getattr(config, name) for name in Config.__slots__ if hasattr(config, name)}
        built = {name: getattr(value, "name", value) for name, value in built.items()} | {"flags": sorted(config.flags)}
        edges = [*network.inputs, *network.outputs]
        header = {
            "version": sys.modules["tensorrt"].__version__,
            "profiles": built.pop("profiles"),
            "built": built,
            "formats": {edge.name: TensorFormat(edge.allowed_formats.bit_length() - 1).name for edge in edges},
        }
        header |= {"twin": network.is_twin, "marked": sorted(network.marked)}
        plant(model, header, marked=network.marked, level=built.get("builder_optimization_level"))
        if built.get("profiling_verbosity") == "DETAILED":
            header["layers"] = '{"Layers": []}'
        body = json.dumps(header).encode() + b"\0" + model.SerializeToString()
        return b"DBLE" + (12 + len(body)).to_bytes(8, "little") + body
