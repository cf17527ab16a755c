"""Packages that add checks and metrics. The examples in docs/extending.md are the first of them."""

import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest

from tests import models
from tests.test_docs import ROOT, blocks
from trtcheck import TrtcheckError
from trtcheck.checks import registry
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.config.reading import tomllib
from trtcheck.config.settings import OutputRule
from trtcheck.core import EnginePrecision, OutputFact
from trtcheck.judge.metrics import metric_named
from trtcheck.judge.tolerance import Variants
from trtcheck.judge.verdict import Judge

PAGE = ROOT / "docs/extending.md"


def package(modules, entry_points):
    """The files of a package called acme, as a wheel holds them."""
    groups = (
        f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in names.items())
        for group, names in entry_points.items()
    )
    return {
        **modules,
        "acme-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: acme\nVersion: 1\n",
        "acme-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "acme-1.dist-info/entry_points.txt": "".join(groups),
        "acme-1.dist-info/RECORD": "",
    }


@pytest.fixture
def site(tmp_path):
    check, _, metric = blocks(PAGE, "python")
    entry_points = tomllib.loads(blocks(PAGE, "toml")[0])["project"]["entry-points"]
    with zipfile.ZipFile(wheel := tmp_path / "acme-1-py3-none-any.whl", "w") as archive:
        for name, text in package({"acme_checks.py": check, "acme_metrics.py": metric}, entry_points).items():
            archive.writestr(name, text)
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--target", tmp_path / "site", wheel]
    subprocess.run(command, check=True)
    return tmp_path / "site"


def classifier(last="Identity(p)", seed=0):
    return make_model(
        f"(float[n,8] x) => (float[n,6] scores) {{ s = MatMul(x, w)  p = Softmax(s)  scores = {last} }}",
        w=weights(seed, 8, 6),
        two=2.0,
    )


def test_an_installed_package_adds_a_check_and_a_metric(site, engines, run_pytest, tmp_path):
    sources = {"good": classifier(), "unscaled": classifier("Mul(p, two)"), "turned": classifier(seed=1)}
    onnx.save(classifier(), engines / "net.onnx")
    for name, model in sources.items():
        onnx.save(model, engines / f"{name}.onnx")
    table = "[engines.{0}]\nengine = '{0}.onnx'\nonnx = 'net.onnx'\ninputs.x.range = [-2, 2]\noutputs.scores.compare = 'cosine'\n"
    (engines / "trtcheck.toml").write_text("".join(map(table.format, sources)))
    path = os.pathsep.join([str(site), os.environ["PYTHONPATH"]])
    done = run_pytest("-k", "probabilities or accuracy", PYTHONPATH=path)
    assert done.code == 1 and len(done.outcomes()) == 6
    # The cosine does not mind a scale that the measured tolerance would, and the other weights still sum to 1.
    assert set(done.failures()) == {"probabilities[unscaled-p0]", "accuracy[turned-p0]"}
    assert "x float32[1,8] uniform   a row sums to 2" in done.failures()["probabilities[unscaled-p0]"]
    assert "cosine" in done.failures()["accuracy[turned-p0]"]
    rows = [line.split()[:3] for line in done.text.splitlines()]
    for row in (["engine", "accuracy", "probabilities"], ["unscaled-p0", "ok", "FAIL"], ["turned-p0", "FAIL", "ok"]):
        assert row in rows
    for view in ("summary.md", "report.html"):
        assert all(
            words in (tmp_path / "report" / view).read_text() for words in ("probabilities", "a row sums to", "cosine")
        )
    for result in (result for result in done.report.results if result.bundle):
        folder = tmp_path / "report" / result.bundle
        assert json.loads((folder / "bundle.json").read_text())["version"] == 5
        command = [sys.executable, "-m", "trtcheck", "replay", folder]
        again = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
        assert again.returncode == 1 and "'scores' is wrong" in again.stdout


@pytest.fixture
def add(tmp_path, monkeypatch):
    """Puts a package on this process's path."""

    def write(group, name, source):
        for file, text in package({"acme.py": source}, {group: {name: "acme:It"}}).items():
            (tmp_path / file).parent.mkdir(exist_ok=True)
            (tmp_path / file).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    sys.modules.pop("acme", None)
    metric_named.cache_clear()


def test_the_example_that_looks_at_the_whole_engine(add, plan, check):
    add("trtcheck.checks", "batching", blocks(PAGE, "python")[1] + "It = Batching")
    for profile, outcome in ((models.ROWS, "passed"), (models.MORE_ROWS, "failed")):
        plan("m", models.doubler(), profile)
        assert check("batching").outcome == outcome


@pytest.mark.parametrize(
    ("name", "source", "cause"),
    [
        ("accuracy", "", "trtcheck has that name"),
        ("my-check", "", "only letters, digits and underscores"),
        ("mine", "import nowhere", "ModuleNotFoundError"),
        ("mine", "class It: pass", "no subclass of trtcheck.Check"),
    ],
)
def test_a_check_that_cannot_be_used_names_its_package(add, name, source, cause):
    add("trtcheck.checks", name, source)
    with pytest.raises(TrtcheckError, match=f"{name} = acme:It.*{cause}.*uninstall acme"):
        registry()


def test_a_misspelt_metric_is_named(plan, check, configure):
    plan("m", models.doubler(), models.ROWS)
    configure("outputs.y.compare = 'unorderd'")
    with pytest.raises(TrtcheckError, match=r"trtcheck.toml: engines.m.outputs.y.compare: .*Did you mean 'unordered'"):
        check("accuracy")


TOGETHER = """
import trtcheck
class It(trtcheck.Metric):
    def compare(self, group):
        assert (list(group.actual), group.precision) == (["a", "b"], "fp16")
        if abs(sum(map(sum, group.actual.values())) - sum(map(sum, group.expected.values()))) > 0.5:
            group.actual["b"][:] = group.expected["b"][:] = 9
            return trtcheck.Verdict.wrong("b", "the total differs")
"""


@pytest.mark.parametrize(
    ("changes", "findings"),
    [
        ({"a": [2, 2], "b": [0, 0]}, []),
        ({"a": [2]}, []),
        ({"b": [1, 2]}, [("value", "b")]),
        ({"c": [2, 0]}, [("value", "c")]),
        ({"b": [1, np.nan]}, [("nan", "b")]),
        ({"a": [np.nan]}, [("nan", "a")]),
        ({"b": [2]}, [("shape", "b")]),
    ],
)
def test_a_metric_gets_its_outputs_together_and_is_spared_nan_and_wrong_shapes(add, changes, findings):
    add("trtcheck.metrics", "total", TOGETHER)
    rules = dict.fromkeys("ab", OutputRule(compare="total"))
    judge = Judge(Variants(EnginePrecision("fp16")), rules, {"a": OutputFact(data_dependent=True)})
    expected = dict.fromkeys("abc", np.ones(2, np.float32))
    verdict = judge.compare({**expected, **{name: np.float32(row) for name, row in changes.items()}}, expected, {})
    assert [(finding.kind, finding.tensor) for finding in verdict.findings] == findings
    assert expected["b"].tolist() == [1, 1]
