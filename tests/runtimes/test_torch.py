"""What the runner promises to a program that has torch."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests import models
from tests.plans import bounds
from tests.runtimes.test_contract import LONG, OnlyDLPack, rows
from trtcheck import Engine, TrtcheckError
from trtcheck.cli.demo.models import make_model

pytestmark = [pytest.mark.contract, pytest.mark.torch, pytest.mark.parametrize("back_end", ["torch"], indirect=True)]


@pytest.fixture
def engine(plan, back_end):
    with Engine(plan("doubler", models.doubler(), models.ROWS)) as engine:
        yield engine


@pytest.fixture
def on_device(engine, torch):
    def place(array):
        block = torch.empty(array.nbytes + 256, dtype=torch.uint8, device=engine.gpu.place)
        aligned = block[-block.data_ptr() % 256 :][: array.nbytes]
        return aligned.view(torch.float32).reshape(array.shape).copy_(torch.from_numpy(array))

    return place


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, OnlyDLPack])
def test_tensors_go_in_and_come_out_with_no_copy(engine, on_device, torch, wrap):
    context, tensor = engine.context(), on_device(rows(4))
    result = context.run({"x": wrap(tensor)}, output="torch")["y"]
    assert [context._native.handle.get_tensor_address(name) for name in "xy"] == [tensor.data_ptr(), result.data_ptr()]
    assert result.device == tensor.device and torch.equal(result, tensor * 2)


def test_awkward_tensors(engine, on_device, torch):
    context = engine.context()
    assert_array_equal(context.run({"x": on_device(rows(8)).T})["y"], rows(8).T * 2)
    assert_array_equal(context.run({"x": torch.ones(2, 8, requires_grad=True)})["y"], np.full((2, 8), 2))
    for tensor in (torch.from_numpy(rows(2)).double(), on_device(rows(2)).double(), on_device(rows(2)).bfloat16()):
        with pytest.raises(TrtcheckError, match=f"is {str(tensor.dtype).removeprefix('torch.')}, but"):
            context.run({"x": tensor})
        assert_array_equal(context.run({"x": tensor}, cast=True)["y"], rows(2) * 2, strict=True)


def test_tensors_are_never_overwritten(engine):
    context = engine.context()
    results = [context.run({"x": rows(4, start)}, output="torch")["y"] for start in range(4)]
    assert [result.tolist() for result in results] == [(rows(4, start) * 2).tolist() for start in range(4)]


def test_vectorized_and_data_dependent_outputs_come_as_tensors(plan, engine):
    model = make_model("(float[2,5,3,3] x) => (float[2,5,3,3] y) { y = Neg(x) }")
    value = np.arange(90, dtype=np.float32).reshape(2, 5, 3, 3)
    with Engine(plan("hwc", model, formats={"y": "HWC"})) as vectorized:
        result = vectorized.context().run({"x": value}, output="torch")["y"]
        assert result.device == engine.gpu.place and result.tolist() == (-value).tolist()
    with Engine(plan("m", models.leading(), {"x": bounds([4, 3]), "scores": bounds([4])})) as growing:
        context, x = growing.context(), rows(4)[:, :3]
        results = [
            context.run({"x": x, "scores": np.float32(np.arange(4) < n) - 0.5}, output="torch") for n in (0, 3, 1)
        ]
        assert [result["y"].tolist() for result in results] == [x[:n].tolist() for n in (0, 3, 1)]


@pytest.mark.gpu
def test_streams_are_torchs_and_a_call_follows_the_current_one(engine, on_device, torch):
    context, tensor, side = engine.context(), on_device(rows(4)), torch.cuda.Stream()
    assert isinstance(context.stream, torch.cuda.Stream)
    context.run({"x": tensor.add_(0)})
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG)
        tensor.add_(1)
        assert_array_equal(context.run({"x": tensor})["y"], rows(4, 1) * 2)
        assert torch.cuda.current_stream() == side
