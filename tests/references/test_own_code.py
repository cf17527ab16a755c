"""A user's code gets the modules beside it, and is left as it is."""

import threading

import numpy as np
import pytest

from tests import models
from trtcheck.config.settings import Settings
from trtcheck.core import extensions
from trtcheck.references import load

IMPORTS = {
    "at the top": ("utils.py", "import utils\ndef run(inputs): return utils.GAIN * inputs['x']"),
    "in the function": ("utils.py", "def run(inputs):\n    import utils\n    return utils.GAIN * inputs['x']"),
    "from a package": ("lib/utils.py", "from lib.utils import GAIN\ndef run(inputs): return GAIN * inputs['x']"),
}


def teams(plan, engines, form):
    """Both engines double, and only the first team's reference does."""
    helper, truth = IMPORTS[form]
    for team, gain in (("a", 2), ("b", 3)):
        folder = plan(f"{team}/{team}", models.doubler(), models.ROWS).parent
        (folder / helper).parent.mkdir(exist_ok=True)
        (folder / helper).write_text(f"GAIN = {gain}")
        (folder / "truth.py").write_text(truth)
        (folder / "trtcheck.toml").write_text(f"engines.{team}.reference = 'truth.py:run'")


@pytest.mark.parametrize("form", IMPORTS)
def test_each_folder_gets_its_own_modules(plan, engines, check, form):
    teams(plan, engines, form)
    assert [check("accuracy", team, examples=0).outcome for team in "ab"] == ["passed", "failed"]


def test_so_do_fixtures_whatever_the_project_has(plan, engines, run_pytest, tmp_path):
    teams(plan, engines, "in the function")
    (tmp_path / "utils.py").write_text("GAIN = 7")
    (tmp_path / "test_own.py").write_text(
        "import numpy, utils\ndef test_own(trt_engines):\n"
        "    a, b = map(trt_engines.reference, 'ab')\n"
        "    assert [it.run({'x': numpy.ones((1, 8), 'f4')})['y'][0, 0] for it in (a, b, a)] == [2, 3, 2]"
    )
    assert run_pytest("-k", "test_own").code == 0


def test_no_module_beside_the_code_hides_a_library(plan, engines, configure, check):
    plan("m", models.doubler(), models.ROWS)
    for name in ("colorsys", "jinja2"):
        (engines / f"{name}.py").write_text("raise SystemExit")
    (engines / "truth.py").write_text("import colorsys, jinja2\ndef run(inputs): return 2 * inputs['x']")
    configure("reference = 'truth.py:run'")
    assert check("accuracy", examples=0).outcome == "passed"


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["module", "program", "traced graph"])
def test_a_torch_reference_leaves_the_users_module_alone(torch, plan, monkeypatch, tmp_path, form):
    from trtcheck import Engine

    net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.5 * (form != "program"))).half()
    if form == "module":
        torch.nn.utils.weight_norm(net[0])
        net.lock, net.library = threading.Lock(), np
    makers = {
        "program": lambda: torch.export.export(net, (torch.ones(2, 8).half(),)),
        "traced graph": lambda: torch.fx.symbolic_trace(net),
    }
    given = makers.get(form, lambda: net)()
    monkeypatch.setattr(extensions, "named", lambda text: given if form != "program" else lambda: given)
    (tmp_path / "model.py").touch()
    with Engine(plan("m", models.doubler(), models.ROWS)) as engine:
        outputs = load(tmp_path / "model.py:net", Settings(), engine.profiles).run({"x": np.ones((2, 8), "f4")})
    assert outputs["y"].dtype == np.float32 and outputs["y"].all()
    assert net.training and {weight.dtype for weight in given.parameters()} == {torch.float16}
    assert torch.backends.mha.get_fastpath_enabled()
