"""torch.export programs and torch modules as references."""

import numpy as np
import pytest

from tests import models
from tests.narrowing import narrowed
from tests.plans import bounds
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.config.settings import Settings
from trtcheck.core import EnginePrecision, Profile, Signature, TensorSpec

pytestmark = pytest.mark.torch
NETS = """
import torch
from trtcheck.cli.demo.models import weights

def held(*arguments):
    return torch.nn.Parameter(torch.from_numpy(weights(*arguments)))

class Dense(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.v, self.c, self.drop = held(0, 8, 32), held(1, 32, 6), held(2, 6), torch.nn.Dropout()

    def forward(self, features):
        return self.drop(torch.tanh(features @ self.w) @ self.v + self.c)

class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = held(0, 50, 4)

    def forward(self, ids, *, gain, power=2):
        rows = torch.nn.functional.embedding(ids.long(), self.table) * gain[..., None]
        return {"rows": rows, "more": [rows**power]}

class Deep(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ParameterList(held(seed, 64, 64) for seed in range(12))

    def forward(self, x):
        for layer in self.layers:
            x = torch.sin(1.4 * (x @ layer))
        return x

dense = Dense()
"""


@pytest.fixture
def worker(lasting_worker):
    return lasting_worker


@pytest.fixture
def nets(engines, torch):
    (engines / "nets.py").write_text(NETS)
    exec(NETS, scope := {})
    return scope


@pytest.fixture
def export(engines, torch):
    def save(module, *args, **options):
        torch.export.save(torch.export.export(module.eval(), args, **options), engines / "net.pt2")

    return save


@pytest.mark.contract
@pytest.mark.parametrize("named", ["net.pt2", "nets.py:dense", "nets.py:Dense"])
def test_an_honest_engine_passes_and_an_altered_weight_fails(plan, check, configure, nets, export, torch, named):
    export(nets["Dense"](), torch.ones(4, 8), dynamic_shapes=[{0: torch.export.Dim("n", max=64)}])
    configure(f"reference = '{named}'\nprecision = 'fp16'")
    plan("m", narrowed(models.dense(), "float16"), models.ROWS, reference=None)
    result = check("accuracy")
    assert result.outcome == check("signature").outcome == "passed" and result.coverage.detects["y"] <= 0.01
    model = models.dense()
    model.graph.initializer[2].raw_data = (weights(2, 6) + np.float32([0, 0.05, 0, 0, 0, 0])).tobytes()
    plan("m", narrowed(model, "float16"), models.ROWS, reference=None)
    assert " x FP16 rounding" in check("accuracy").message


LOOKUP = """(float[b,s] gain, int32[b,s] ids) => (float[b,s,4] output1, float[b,s,4] output0) {
    rows = Gather(table, ids)  g = Unsqueeze(gain, last)  output0 = Mul(rows, g)  output1 = Mul(output0, output0) }"""


def test_a_program_tells_its_names_its_ranges_and_its_vocabulary(plan, check, configure, nets, export, torch):
    sizes = {0: torch.export.Dim("b", max=3), 1: 4 * torch.export.Dim("s", min=3, max=9)}
    keywords = {"gain": torch.ones(2, 16), "power": 2}
    shapes = {"ids": sizes, "gain": sizes, "power": None}
    export(nets["Lookup"](), torch.ones(2, 16, dtype=torch.int32), kwargs=keywords, dynamic_shapes=shapes)
    configure("reference = 'net.pt2'")
    model = make_model(LOOKUP, table=weights(0, 50, 4), last=[-1])
    profile = dict.fromkeys(("ids", "gain"), bounds([1, 1], [2, 16], [8, 64]))
    plan("m", model, profile, reference=None)
    result = check("accuracy")
    assert result.outcome == "passed" and set(result.counts) <= {"ok", "out of range"}, result.message
    assert all(words in " ".join(result.inferred) for words in ("1 to 3 ", "12 to 36 in steps of 4", "ids: 0 to 49"))
    plan("m", model, profile, reference=None, fault="output0[ids == 49] = 0")
    assert check("accuracy").outcome == "failed"


def test_a_program_in_half_precision_is_widened_and_tells_the_precision(plan, check, configure, nets, export, torch):
    class Typed(nets["Dense"]):
        def forward(self, x):
            return super().forward(x.half()).float()

    export(Typed().half(), torch.ones(4, 8), dynamic_shapes=[{0: torch.export.Dim("n")}])
    configure("reference = 'net.pt2'")
    plan("m", narrowed(models.dense(), "float16"), models.ROWS, reference=None)
    result = check("accuracy")
    assert (result.outcome, result.precision) == ("passed", "fp16 (from the reference)")


IN_HALVES = """
y = x.astype('f2')
for seed in range(12):
    w = (np.random.RandomState(seed).standard_normal((64, 64)) * (2 / 64) ** 0.5).astype('f2')
    y = np.sin(np.float16(1.4) * (y.astype('f4') @ w.astype('f4')).astype('f2'))
y = y.astype('f4') * {}
"""


@pytest.mark.parametrize("named", ["nets.py:Deep", "nets.py:run"])
def test_a_model_that_magnifies_rounding_gets_the_room_that_it_needs(plan, check, configure, nets, engines, named):
    (engines / "nets.py").write_text(
        f"{NETS}\ndeep = Deep()\ndef run(inputs): return deep(torch.from_numpy(inputs['x']))"
    )
    configure(f"reference = '{named}'\nprecision = 'fp16'\nmax_tolerance = 0.25\ninputs.x.distributions = ['normal']")
    model, rows = (
        make_model("(float[n,64] x) => (float[n,64] y) { y = Neg(x) }"),
        {"x": bounds([4, 64], [8, 64], [9, 64])},
    )
    plan("m", model, rows, reference=None, fault=IN_HALVES.format(1))
    result = check("accuracy", examples=2)
    assert result.outcome == "passed" and result.worst["y"].error > 0.016
    plan("m", model, rows, reference=None, fault=IN_HALVES.format(1.6))
    assert check("accuracy", examples=2).outcome == "failed"


@pytest.mark.parametrize(("data", "message"), [(b"junk", "cannot load it"), (b"", "the file is empty")])
def test_a_damaged_program_is_named(plan, check, configure, engines, data, message):
    plan("m", models.dense(), models.ROWS, reference=None)
    (engines / "net.pt2").write_bytes(data)
    configure("reference = 'net.pt2'")
    result = check("accuracy")
    assert result.outcome == "failed" and message in result.message and "net.pt2" in result.message


def test_a_program_with_a_fixed_size_checks_that_size(plan, check, configure, nets, export, torch):
    export(nets["Dense"](), torch.ones(5, 8))
    configure("reference = 'net.pt2'")
    plan("m", models.dense(), models.ROWS, reference=None)
    result = check("accuracy")
    assert result.outcome == check("signature").outcome == "passed" and "5 to 5" in result.not_checked[0]


def test_a_program_in_training_mode_is_refused(plan, check, configure, nets, engines, torch):
    torch.export.save(torch.export.export(nets["Dense"](), (torch.ones(4, 8),)), engines / "net.pt2")
    configure("reference = 'net.pt2'")
    plan("m", models.dense(), models.ROWS, reference=None)
    assert "exported in training mode" in check("accuracy").message


def test_only_a_rounded_run_does_without_the_kernels_that_hide_an_lstms_steps(torch, tmp_path):
    from trtcheck.references.torch import TorchReference

    class Telling(torch.nn.Module):
        def forward(self, x):
            return x * torch.backends.mkldnn.enabled

    signature = Signature({"x": TensorSpec("x", "float32", (1,))}, {"y": TensorSpec("y", "float32", (1,))})
    source = TorchReference(tmp_path / "net.pt2", Settings(), Profile(0, {}, signature), Telling())
    inputs = {"x": np.ones(1, np.float32)}
    assert source.variants(EnginePrecision("fp16")).rounded(inputs)["y"] == 0 and source.run(inputs)["y"] == 1


@pytest.mark.transformers
def test_the_module_of_a_programs_output_type_is_imported(plan, check, configure, nets, export, torch):
    from transformers.modeling_outputs import BaseModelOutput

    class Wrapped(nets["Dense"]):
        def forward(self, x):
            return BaseModelOutput(last_hidden_state=super().forward(x))

    export(Wrapped(), torch.ones(4, 8))
    configure("reference = 'net.pt2'")
    plan("m", models.dense(), {"x": bounds([4, 8])}, reference=None)
    assert check("accuracy").outcome == "passed"
