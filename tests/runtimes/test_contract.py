"""What the runner promises, on the double and on real TensorRT alike, with torch and without."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests import models
from tests.arrays import GpuArray, assert_identical
from tests.opsets import needs_opset
from tests.plans import bounds
from trtcheck import Engine, TrtcheckError
from trtcheck.cli.demo.models import make_model
from trtcheck.core import DTYPES
from trtcheck.core.dtypes import from_torch
from trtcheck.runtimes.device.driver import Event
from trtcheck.runtimes.tensorrt import memory

pytestmark = [pytest.mark.contract, pytest.mark.usefixtures("back_end")]
LONG = 1_000_000_000  # Cycles: about half a second.
ONNX_NAMES = {"float32": "float", "fp8": "float8e4m3fn"}


def rows(count, start=0):
    return np.arange(start, start + count * 8, dtype=np.float32).reshape(count, 8)


@pytest.fixture
def engine(plan):
    with Engine(plan("doubler", models.doubler(), models.ROWS, models.MORE_ROWS)) as engine:
        yield engine


@pytest.fixture
def context(engine):
    return engine.context()


def test_tensors_and_profiles_are_described(engine):
    assert str(engine.signature.inputs["x"]) == "float32[?,8]"
    assert list(engine.signature.outputs) == ["y"]
    assert [dict(profile.bounds) for profile in engine.profiles] == [models.ROWS, models.MORE_ROWS]


@pytest.mark.parametrize(("count", "index"), [(1, 0), (8, 0), (16, 0), (17, 1), (64, 1)])
def test_the_tightest_profile_is_chosen(engine, count, index):
    assert engine.profile_for({"x": (count, 8)}).index == index


def test_no_profile_fits(engine):
    with pytest.raises(TrtcheckError, match=r"profile 1 takes \[8,8\] to \[64,8\]"):
        engine.profile_for({"x": (65, 8)})


def test_one_context_changes_shape_and_profile(context):
    for profile, count in [(0, 1), (0, 16), (1, 64), (1, 8), (0, 3)]:
        context.set_profile(profile)
        assert context.profile.index == profile
        assert_identical(context.run({"x": rows(count)})["y"], rows(count) * 2)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": rows(17)}, r"shape \[17,8\]; profile 0 takes \[1,8\] to \[16,8\]"),
        ({"x": rows(2)[:, :7]}, r"shape \[2,7\]"),
        ({"x": rows(2)[0]}, r"shape \[8\]"),
        ({"x": rows(2).astype(np.float64)}, "is float64, but the engine takes float32.*cast=True"),
        ({"x": [[1.0] * 8]}, "is a list"),
        ({"X": rows(2)}, "Did you mean 'x'"),
        ({}, "'x' .* is missing"),
    ],
)
def test_bad_inputs_are_refused_and_the_context_lives_on(context, inputs, message):
    with pytest.raises(TrtcheckError, match=message):
        context.run(inputs)
    assert_array_equal(context.run({"x": rows(2)})["y"], rows(2) * 2)


def test_cast_on_request(engine, context):
    wide = GpuArray(rows(2).astype(np.int64), engine.gpu)
    for value in (rows(2).astype(np.int64), rows(2).astype(">f4"), wide):
        assert_identical(context.run({"x": value}, cast=True)["y"], rows(2) * 2)
    with pytest.raises(TrtcheckError, match="is int64, but"):
        context.run({"x": wide})


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def test_awkward_arrays(engine, context):
    frozen = rows(4)
    frozen.flags.writeable = False
    views = (rows(4)[::-1], np.asfortranarray(rows(4)), rows(8)[::2], frozen, np.broadcast_to(rows(1), (4, 8)))
    for value in views:
        assert_array_equal(context.run({"x": value})["y"], value * 2)
    assert_array_equal(context.run({"x": OnlyDLPack(rows(3))})["y"], rows(3) * 2)
    assert_array_equal(context.run({"x": GpuArray(rows(3), engine.gpu, offset=4)})["y"], rows(3) * 2)
    transposed, backwards = (
        GpuArray(rows(8), engine.gpu, strides=(4, 32)),
        GpuArray(rows(8), engine.gpu, strides=(-32, 4)),
    )
    backwards.__cuda_array_interface__["data"] = (backwards.memory.address + 7 * 32, False)
    assert_array_equal(context.run({"x": transposed})["y"], rows(8).T * 2)
    assert_array_equal(context.run({"x": backwards})["y"], rows(8)[::-1] * 2)


def test_device_inputs_are_not_copied(engine, context):
    array = GpuArray(rows(4), engine.gpu)
    assert_array_equal(context.run({"x": array})["y"], rows(4) * 2)
    assert context._native.handle.get_tensor_address("x") == array.memory.address


def test_outputs_are_never_overwritten(context):
    results = [context.run({"x": rows(4, start)})["y"] for start in range(4)]
    results += [context.guarded_run({"x": rows(4, start)})[0]["y"] for start in range(4, 8)]
    for start, result in enumerate(results):
        assert_array_equal(result, rows(4, start) * 2)


def test_a_loop_of_equal_shapes_can_be_interrupted_by_anything(context):
    for interruption in (
        lambda: context.run({"x": rows(3)}),
        lambda: context.enqueue({"x": rows(9, 7)}).wait(),
        lambda: context.set_profile(1),
        lambda: context.run({"x": rows(8).astype(np.int32)}, cast=True),
    ):
        for start in range(3):
            assert_identical(context.run({"x": rows(8, start)[::-1]})["y"], rows(8, start)[::-1] * 2)
        assert context._fast_path
        interruption()


def test_enqueue_then_wait_on_the_callers_streams(engine, context):
    with engine.gpu.current():
        first, second = engine.gpu.new_stream(), engine.gpu.new_stream()
        engine.gpu.delay(first, 50_000_000)
    streams = [first, second.cuda_stream, None, SimpleNamespace(__cuda_stream__=lambda: (0, first.cuda_stream))]
    calls = [context.enqueue({"x": rows(2 + n, n)}, stream=stream) for n, stream in enumerate(streams)]
    for n, call in reversed(list(enumerate(calls))):
        assert_array_equal(call.wait()["y"], rows(2 + n, n) * 2)


@pytest.mark.parametrize("is_named", [False, True], ids=["the caller's stream", "the stream that the array names"])
def test_a_call_waits_for_the_work_that_makes_its_input(engine, context, is_named):
    gpu = engine.gpu
    array, later = GpuArray(rows(4), gpu), GpuArray(rows(4, 1), gpu)
    context.run({"x": array})
    with gpu.current():
        stream = gpu.new_stream() if is_named else gpu.callers_stream()
        gpu.delay(stream, LONG)
        gpu.copy(array.memory, later.memory, stream)
    array.__cuda_array_interface__["stream"] = stream.cuda_stream if is_named else None
    assert_array_equal(context.run({"x": array})["y"], rows(4, 1) * 2)


@pytest.mark.parametrize(
    "step",
    [
        lambda context, inputs: context.run(inputs),
        lambda context, inputs: context.set_profile(1),
        lambda context, inputs: context.close(),
    ],
    ids=["a call on another stream", "a change of profile", "closing"],
)
def test_a_call_in_flight_is_waited_for(engine, context, step):
    gpu, inputs = engine.gpu, {"x": GpuArray(rows(8), engine.gpu)}
    with gpu.current():
        stream, ended = gpu.new_stream(), Event()
        for earlier in (stream, None):  # A first call on a stream allocates, which may wait for the whole GPU.
            context.enqueue(inputs, stream=earlier).wait()
        gpu.delay(stream, LONG)
        call = context.enqueue(inputs, stream=stream)
        ended.record(stream)
        assert not ended.query()
        step(context, inputs)
        assert ended.query()
    assert_array_equal(call.wait()["y"], rows(8) * 2)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_goes_in_and_comes_out(plan, dtype, back_end):
    kind, scale = ONNX_NAMES.get(dtype, dtype), {"one": 1.0, "zero": np.zeros((), DTYPES[dtype].numpy)}
    if dtype in ("int8", "fp8"):
        body = "a = DequantizeLinear(x, one, zero)  b = Transpose(a)  y = QuantizeLinear(b, one, zero)"
    elif dtype == "uint8":
        body = "a = Cast <to = 1> (x)  b = Transpose(a)  y = Cast <to = 2> (b)"
    else:
        body = "y = Transpose(x)"
    model = make_model(f"({kind}[n,3] x) => ({kind}[3,n] y) {{ {body} }}", opset=19, **scale)
    low, high = DTYPES[dtype].limits
    value = np.array([[low, high, 1], [0, 1, high]]).astype(DTYPES[dtype].numpy)
    with (
        Engine(plan("m", model, {"x": bounds([1, 3], [2, 3], [4, 3])})) as engine,
        engine.context() as context,
    ):
        assert engine.signature.inputs["x"].dtype == dtype
        result = context.run({"x": value})["y"]
        assert result.dtype == value.dtype
        assert result.tobytes() == value.T.tobytes()
        assert context.guarded_run({"x": value})[0]["y"].tobytes() == result.tobytes()
        if back_end == "torch":
            tensor = context.run({"x": value}, output="torch")["y"]
            assert (
                str(tensor.dtype) == f"torch.{DTYPES[dtype].torch}" and from_torch(tensor).tobytes() == result.tobytes()
            )


def test_scalars_and_static_shapes(plan):
    model = make_model(
        "(float[2] x, float k) => (float[2] y, float s) { y = Mul(x, k)  s = ReduceSum <keepdims = 0> (y) }"
    )
    with Engine(plan("m", model)) as engine:
        outputs = engine.context().run({"x": np.float32([1, 2]), "k": np.float32(3)})
    assert_identical(outputs["y"], np.float32([3, 6]))
    assert_identical(outputs["s"], np.array(9, np.float32))


def test_empty_tensors(plan):
    model = make_model(
        "(float[p,8] past, float[n,8] x) => (float[t,8] y, float[p,8] z) { y = Concat <axis = 0> (past, x)  z = Neg(past) }"
    )
    with Engine(plan("m", model, {"past": bounds([0, 8], [2, 8], [4, 8]), **models.ROWS})) as engine:
        context = engine.context()
        for count, past in ((0, rows(0)), (2, rows(2)), (0, GpuArray(rows(0), engine.gpu))):
            outputs = context.run({"past": past, "x": rows(1, 50)})
            assert outputs["y"].tolist() == rows(count).tolist() + rows(1, 50).tolist()
            assert outputs["z"].shape == (count, 8)


def test_shape_tensors(plan):
    limits = bounds([1, 1], [2, 3], [5, 7])
    with Engine(plan("m", models.expander(), {"size": limits})) as engine:
        assert engine.signature.inputs["size"].is_shape
        assert engine.profiles[0].bounds["size"] == limits
        context, x = engine.context(), np.float32([[2]])
        for size in (np.array([5, 7]), np.array([1, 2])):
            for given in (size, GpuArray(size, engine.gpu)):
                assert_array_equal(context.run({"x": x, "size": given})["y"], np.full(size, 4))
        with pytest.raises(TrtcheckError, match=r"'size' has values \[6,1\]"):
            context.run({"x": x, "size": np.array([6, 1])})


def test_shapes_that_disagree_bring_tensorrts_own_words(plan):
    model = make_model("(float[n,8] x, float[m,8] z) => (float[n,16] y) { y = Concat <axis = 1> (x, z) }")
    with Engine(plan("m", model, {**models.ROWS, "z": models.ROWS["x"]})) as engine:
        context = engine.context()
        with pytest.raises(TrtcheckError, match=r"together: x \[2,8\], z \[3,8\].\n  TensorRT: \w+"):
            context.run({"x": rows(2), "z": rows(3)})


@needs_opset(24)
def test_an_aliased_output_updates_its_input_in_place(plan):
    model = make_model(
        "(float[1,2,6,4] cache, float[1,2,1,4] new, int64[1] at) => (float[1,2,6,4] out) { out = TensorScatter(cache, new, at) }",
        opset=24,
    )
    with Engine(plan("m", model)) as engine:
        context, host = engine.context(), np.zeros((1, 2, 6, 4), np.float32)
        cache = GpuArray(host, engine.gpu)
        new = np.ones((1, 2, 1, 4), np.float32)
        calls = [context.enqueue({"cache": cache, "new": new, "at": np.array([at])}) for at in (1, 4)]
        second, first = (call.wait()["out"] for call in reversed(calls))
        assert first[0, 0, :, 0].tolist() == [0, 1, 0, 0, 0, 0]
        assert second[0, 0, :, 0].tolist() == cache.read()[0, 0, :, 0].tolist() == [0, 1, 0, 0, 1, 0]
        assert context.run({"cache": host, "new": new, "at": np.array([0])})["out"].sum() == 8
        outputs, faults = context.guarded_run({"cache": host, "new": new, "at": np.array([0])})
        assert outputs["out"].sum() == 8 and not faults and not host.any()


# TensorRT builds CHW16 only for a DLA, so test_loading.py holds that one to the double alone.
@pytest.mark.parametrize("edge", ["x", "y"])
@pytest.mark.parametrize("layout", ["CHW2", "CHW4", "CHW32", "HWC", "HWC8", "HWC16", "DHWC", "DHWC8", "CDHW32"])
def test_vectorized_layouts(plan, layout, edge):
    dtype = {"HWC": "float32", "DHWC": "float32", "CHW32": "float32", "CHW4": "int8"}.get(layout, "float16")
    shape = (2, 35, 2, 3, 5) if "D" in layout else (2, 35, 3, 5)
    tensor = f"{ONNX_NAMES.get(dtype, dtype)}[{','.join(map(str, shape))}]"
    body, modulus = "y = Neg(x)", 2039
    if dtype == "int8":
        body, modulus = (
            "a = DequantizeLinear(x, one, zero)  b = Neg(a)  y = QuantizeLinear(b, one, zero)",
            127,
        )
    model = make_model(f"({tensor} x) => ({tensor} y) {{ {body} }}", one=1.0, zero=np.int8(0))
    value = (np.arange(np.prod(shape)) % modulus).reshape(shape).astype(dtype)
    with Engine(plan("m", model, formats={edge: layout})) as engine:
        assert engine.handle.get_tensor_format(edge, 0).name == layout
        context = engine.context()
        for given in (value, GpuArray(value, engine.gpu)):
            assert_identical(context.run({"x": given})["y"], -value)
        outputs, faults = context.guarded_run({"x": value})
        assert_identical(outputs["y"], -value)
        assert not faults


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32", "int64", "bool"])
def test_data_dependent_outputs_grow_shrink_and_vanish(plan, dtype):
    profile = {"x": bounds([1, 3], [50, 3], [900, 3]), "scores": bounds([1], [50], [900])}
    x = (np.arange(2700).reshape(900, 3) % 7).astype(DTYPES[dtype].numpy)
    with Engine(plan("m", models.leading(ONNX_NAMES.get(dtype, dtype)), profile)) as engine:
        context, results, addresses = engine.context(), [], []
        counts = [0, 1, 900, 5, 0, 300]
        for count in counts:
            scores = np.where(np.arange(900) < count, 1, -1).astype(np.float32)
            results.append(context.run({"x": x, "scores": scores})["y"])
            addresses.append(context._native.growing["y"].buffer.memory.address)
        for count, result in zip(counts, results, strict=True):
            assert_identical(result, x[:count])
        assert len(set(addresses[2:])) == 1
        assert all(address and address % 512 == 0 for address in addresses)


def test_the_poison_is_in_place_before_a_data_dependent_output_is_written(plan):
    with Engine(plan("m", models.leading(), models.LEADING)) as engine:
        context, x = engine.context(), rows(9)[:, :3].copy()
        for count in (2, 9, 1):
            outputs, faults = context.guarded_run({"x": x, "scores": np.float32(np.arange(9) < count)})
            assert_identical(outputs["y"], x[:count])
            assert not faults


def test_a_partly_written_output_is_cleared_before_the_engine_writes_it(plan):
    path = plan("m", models.leading(), models.LEADING), plan("fixed", models.doubler(), models.ROWS)
    with Engine(path[0], partly_written=["y"]) as growing, Engine(path[1], partly_written=["y"]) as fixed:
        first, second = growing.context(), fixed.context()
        for start in range(3):
            x = rows(4, start)
            assert_identical(first.run({"x": x[:, :3], "scores": np.float32([1, 1, 0, 0])})["y"], x[:2, :3])
            assert_identical(second.run({"x": x})["y"], x * 2)


def test_an_allocator_error_reaches_the_caller(plan, monkeypatch):
    profile = {"x": bounds([4, 3]), "scores": bounds([4])}
    inputs = {"x": np.ones((4, 3), np.float32), "scores": np.ones(4, np.float32)}

    def full(*_):
        raise MemoryError("nothing left")

    with Engine(plan("m", models.leading(), profile)) as engine:
        context = engine.context()
        with monkeypatch.context() as patch, pytest.raises(TrtcheckError, match="output 'y': nothing left"):
            patch.setattr(memory, "Buffer", full)
            context.run(inputs)
        assert_array_equal(context.run(inputs)["y"], inputs["x"])


def test_a_failed_capture_spoils_nothing(plan):
    inputs = {"x": rows(4)[:, :3], "scores": np.float32([1, 1, -1, -1])}
    with Engine(plan("m", models.sum_of_leading(), models.LEADING)) as engine:
        context = engine.context()
        with pytest.raises(TrtcheckError, match="needs the host"):
            context.capture(inputs)
        assert_array_equal(engine.context().run(inputs)["y"], inputs["x"][:2].sum(0))
    with Engine(plan("other", models.doubler(), models.ROWS)) as engine:
        replay = engine.context().capture({"x": rows(2)})
        assert_array_equal(replay({"x": rows(2, 5)})[0]["y"], rows(2, 5) * 2)


def test_the_delay_holds_a_stream_for_its_cycles(engine):
    gpu = engine.gpu
    with gpu.current():
        stream, events = gpu.new_stream(), [Event(timing=True) for _ in range(3)]
        for event, cycles in zip(events, (LONG // 10, LONG // 20, LONG // 10), strict=True):
            gpu.delay(stream, cycles)
            event.record(stream)
        events[-1].synchronize()
        assert events[1].milliseconds_to(events[2]) > 1.5 * events[0].milliseconds_to(events[1]) > 15


def test_a_pool_serves_many_threads(engine):
    counts = [1 + n * 7 % 64 for n in range(60)]
    with engine.pool(3) as pool, ThreadPoolExecutor(6) as threads:
        results = list(threads.map(lambda count: pool.run({"x": rows(count, count)})["y"], counts))
        assert len({context.stream.cuda_stream for context in pool._idle}) == len(pool._idle) <= 3
    for count, result in zip(counts, results, strict=True):
        assert_array_equal(result, rows(count, count) * 2)


def test_a_pool_takes_a_context_back_after_an_exception(engine):
    with engine.pool(1) as pool:
        with pytest.raises(KeyError), pool.context(1) as first:
            with pytest.raises(TimeoutError), pool.context(timeout=0.01):
                pass
            raise KeyError
        with pool.context(timeout=1) as second:
            assert second is first
            assert second.profile.index == 0
    with pytest.raises(TrtcheckError, match="pool is closed"):
        pool.run({"x": rows(1)})


def test_closed_things_say_so(engine, context):
    engine.close()
    with pytest.raises(TrtcheckError, match="context is closed"):
        context.run({"x": rows(1)})
    with pytest.raises(TrtcheckError, match="engine is closed"):
        engine.context()


def test_an_ultralytics_prefix_is_skipped(plan):
    path = plan("m", models.doubler(), models.ROWS)
    metadata = json.dumps({"args": {"half": True}}).encode()
    path.write_bytes(len(metadata).to_bytes(4, "little") + metadata + path.read_bytes())
    with Engine(path) as engine:
        assert_array_equal(engine.context().run({"x": rows(1)})["y"], rows(1) * 2)
        assert engine.arithmetic().precisions == {"fp16"}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[: len(data) // 2], "truncated or damaged.*\n  TensorRT: "),
        (lambda data: b"not a plan " * 100, "not a plan for this runtime.*\n  TensorRT: "),
        (lambda data: b"", "is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_bad_plan_is_named_with_its_cause(plan, spoil, message):
    path = plan("m", models.doubler(), models.ROWS)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(TrtcheckError, match=f"m.engine: .*{message}"):
        Engine(path)


def test_a_plugin_that_cannot_be_loaded_is_named(plan, tmp_path):
    path = plan("m", models.doubler(), models.ROWS)
    with pytest.raises(TrtcheckError, match=r"m.engine: The plugin .*libgone.so cannot be loaded"):
        Engine(path, plugins=[tmp_path / "libgone.so"])
