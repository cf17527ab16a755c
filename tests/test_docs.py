"""The manual's commands and examples run, and its tables miss nothing."""

import dataclasses
import importlib
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

from tests import models
from trtcheck.checks import registry
from trtcheck.checks.run import Options
from trtcheck.checks.suite import Suite
from trtcheck.cli.demo.models import make_model
from trtcheck.config import settings as config
from trtcheck.config.discover import discover
from trtcheck.config.reading import read_config
from trtcheck.core import EnginePrecision
from trtcheck.judge.tolerance import Variants
from trtcheck.judge.verdict import Judge
from trtcheck.plugin import options
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(page):
    """Installing, and running this very suite, are left to .ci/run."""
    parts = [part for block in blocks(page, "sh") for line in block.splitlines() for part in line.split(" && ")]
    return [part for part in parts if not part.startswith(("pip install", "python -m pytest"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page) and page != TUTORIAL], ids=lambda page: page.name
)
def test_commands(page, plan, engines, configure, run_inline, cli, tmp_path):
    environment = dict(os.environ)
    plan("encoder", models.dense(), models.ROWS, fault="milliseconds = 9")
    if page.name in ("README.md", "failures.md"):
        onnx.save(models.dense(seed=page.name == "failures.md"), engines / "source.onnx")
        configure(
            "engine = 'source.onnx'\nonnx = 'encoder.onnx'\nprofiles = [{ x = { min = [1, 8], max = [16, 8] } }]",
            "backbone",
        )
    if page.name == "failures.md":
        run_inline("-k", "accuracy and backbone")
    elif page.name == "README.md":  # Its demo needs no GPU.
        (engines / "encoder.engine").unlink()
        environment |= {"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""}
    (tmp_path / "pytest.ini").write_text("[pytest]\n" + ("" if page.name == "ci.md" else "trt_examples = 2\n"))
    for line in commands(page):
        program, *words = shlex.split(line, comments=True)
        if page.name == "README.md" or "-n" in words:
            command = [sys.executable, "-m", program, *words]
            ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
            done = SimpleNamespace(code=ended.returncode, text=ended.stdout + ended.stderr)
        else:
            done = run_inline(*words, folder=None) if program == "pytest" else cli(*words)
        assert done.code == ("# exits with 1" in line), f"{line}\n{done.text}"


@pytest.mark.torch
@pytest.mark.contract
@pytest.mark.longest
def test_the_tutorial(tmp_path):
    """Each file is written where the text before it says, and each output has the lines that it shows."""
    (tmp_path / "pytest.ini").write_text("[pytest]\ntrt_examples = 4\n")
    steps = re.findall(r"(?s)(.*?)```(\w+)\n(.*?)```", TUTORIAL.read_text(encoding="utf-8"))
    printed = ""
    for prose, language, block in steps:
        if language in ("python", "toml"):
            with (tmp_path / re.findall(r"`(\S+\.(?:py|toml))`", prose)[-1]).open("a") as file:
                file.write(block)
            assert "what it prints" not in prose or block in printed
        elif language == "text":
            assert [line for line in block.splitlines() if line.strip() != "..." and line not in printed] == [], printed
        for line in block.splitlines() if language == "sh" else ():
            words = shlex.split(line, comments=True)
            command = [sys.executable, *(words[1:] if words[0] == "python" else ["-m", *words])]
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
            printed = done.stdout
            assert done.returncode == ("# exits with 1" in line), f"{line}\n{printed}{done.stderr}"
    assert "No regression." in printed


def test_python_examples(plan, run_inline, tmp_path, monkeypatch):
    plan("encoder", models.dense(), models.ROWS)
    plan("backbone", models.doubler(), models.ROWS)
    *own_tests, runner = blocks(ROOT / "docs/api.md", "python")
    (tmp_path / "test_own.py").write_text("\n".join(own_tests))
    assert "2 passed" in run_inline("-k", "test_own").text
    (tmp_path / "example.py").write_text(runner)
    monkeypatch.chdir(tmp_path)
    assert runpy.run_path("example.py")["outputs"]["y"].shape == (4, 6)


def test_the_functions_that_a_configuration_names(plan, engines, configure, check):
    plan("m", make_model("(float[n,8] x) => (float[n,8] y) { y = Tanh(x) }"), models.ROWS, reference=None)
    (engines / "mine.py").write_text(
        "".join(block for page in ("references", "quality") for block in blocks(ROOT / f"docs/{page}.md", "python"))
    )
    (engines / "rows/3").mkdir(parents=True)
    (engines / "rows/3/a.txt").write_text("0 0 0 1 0 0 0 0")
    configure("reference = 'mine.py:run'\nsamples = 'rows'\npreprocess = 'mine.py:load'\nmetrics.'mine.py:score' = 1")
    assert check("accuracy").outcome == check("quality").outcome == "passed"


@pytest.mark.parametrize(
    "text",
    [block for page in PAGES for block in blocks(page, "toml") if "[project" not in block],
    ids=lambda text: str(len(text)),
)
def test_configurations(text, tmp_path):
    (tmp_path / "trtcheck.toml").write_text(text)
    assert read_config(tmp_path / "trtcheck.toml").engines


def test_every_option_and_key_is_documented():
    page = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    kinds = (config.Settings, config.InputRule, config.OutputRule, config.DimRule, config.Build)
    names = [
        *map(options.flag, options._OPTIONS),
        *(field.name for kind in kinds for field in dataclasses.fields(kind)),
    ]
    assert [name for name in names if not re.search(rf"[`.]{name}[`. ]", page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((.*?)\)", page.read_text(encoding="utf-8"))
    ):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_benchmark_that_the_manual_names_can_be_imported():
    names = {name for page in PAGES for name in re.findall(r"-m (benchmarks\.\w+)", page.read_text(encoding="utf-8"))}
    assert names and all(map(importlib.import_module, sorted(names)))


def test_every_check_is_documented():
    page = (ROOT / "docs/checks.md").read_text(encoding="utf-8")
    assert re.findall(r"(?m)^\| \[?`(\w+)`", page) == list(registry())


def test_the_default_caps_are_those_of_the_manual():
    page = (ROOT / "docs/tolerances.md").read_text(encoding="utf-8")
    caps = [Judge(Variants(EnginePrecision(name))).cap for name in ("fp16", "bf16", "int8")]
    assert caps == [int(share) / 100 for share in re.findall(r"\| (\d+)%", page)]


def test_the_architectures_example_check_works(plan, check, tmp_path, monkeypatch):
    source, test = blocks(ROOT / "docs/architecture.md", "python")
    (tmp_path / "repeat.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    checks = {**registry(), "repeat": importlib.import_module("repeat").Repeat()}
    exec(test, scope := {})

    def run(name):
        with Worker() as worker:  # A new one, which finds that module.
            session = Session(discover([tmp_path / "engines"])[0], worker)
            return Suite(session, Options(checks=checks)).run(checks[name], 0).result

    scope["test_a_drifting_engine_fails"](plan, run)
