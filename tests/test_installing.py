"""What pip is asked for on each kind of machine, and what the manual tells people to give it. All offline."""

import configparser
import re
import shlex
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from trtcheck.core import LoadError
from trtcheck.runtimes.tensorrt import library

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
EVERY = [Requirement(line) for lines in (PROJECT["dependencies"], *EXTRAS.values()) for line in lines]
MACHINES = {
    "linux": ("linux", "x86_64", "6.8.0-45-generic"),
    "windows": ("win32", "AMD64", "11"),
    "mac": ("darwin", "arm64", "24.1.0"),
    "arm server": ("linux", "aarch64", "6.8.0-1015-aws"),
    "jetpack 6": ("linux", "aarch64", "5.15.148-tegra"),
    "jetpack 6, real-time": ("linux", "aarch64", "5.15.148-rt-tegra"),
}


def asked_for(machine="linux", python="3.10", extra=None):
    keys = ("sys_platform", "platform_machine", "platform_release", "python_version")
    environment = dict(zip(keys, (*MACHINES[machine], python), strict=True))
    wanted = map(Requirement, PROJECT["dependencies"] + (EXTRAS[extra] if extra else []))
    return [each for each in wanted if not each.marker or each.marker.evaluate(environment)]


def allows(name, version, **where):
    wanted = [each for each in asked_for(**where) if each.name == name]
    assert wanted, name
    return all(version in each.specifier for each in wanted)


@pytest.mark.parametrize("extra", [None, *EXTRAS])
@pytest.mark.parametrize(
    ("machine", "runtimes"),
    [
        ("linux", {"onnxruntime-gpu"}),
        ("windows", {"onnxruntime-gpu"}),
        ("mac", {"onnxruntime"}),
        ("arm server", {"onnxruntime"}),
        ("jetpack 6", set()),
        ("jetpack 6, real-time", set()),
    ],
)
def test_a_machine_gets_one_onnx_runtime_and_a_jetson_keeps_its_own(machine, runtimes, extra):
    assert {each.name for each in asked_for(machine, extra=extra) if each.name.startswith("onnxruntime")} == runtimes


def test_a_mac_gets_no_cuda_bindings():
    assert [name for name in MACHINES if "cuda-bindings" not in {each.name for each in asked_for(name)}] == ["mac"]


def test_nothing_asks_for_tensorrt_torch_or_the_namesake():
    assert "cuda" in EXTRAS
    assert [each for each in EVERY if re.search("tensorrt|torch|trtcheck", canonicalize_name(each.name))] == []


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12"])
def test_numpy_1_can_stay(python):
    """pip takes the newest ml_dtypes and onnx that it may, and replaces NumPy if they need a newer one."""
    assert allows("numpy", "1.23.5", python=python) and allows("numpy", "2.2", python=python)
    assert not allows("ml_dtypes", "0.6", python=python)
    assert allows("onnx", "1.24", python=python) == (python != "3.11")


@pytest.mark.parametrize("extra", [None, *EXTRAS])
def test_no_extra_upgrades_an_onnx_runtime_that_would_do(extra):
    assert allows("onnxruntime-gpu", "1.20.0", extra=extra)


@pytest.mark.parametrize(("name", "version"), [("polygraphy", "0.49.26"), ("pydantic", "2.10.0")])
def test_a_version_that_is_known_to_break_is_ruled_out(name, version):
    assert not allows(name, version)


def test_every_dependency_has_a_lower_bound_and_tox_installs_it():
    assert [each for each in EVERY if ">=" not in {clause.operator for clause in each.specifier}] == []
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(ROOT / "tox.ini", encoding="utf-8")
    oldest = tox["testenv:oldest"]
    assert "oldest" in tox["tox"]["env_list"] and "--resolution lowest-direct" in oldest["commands_pre"]
    assert oldest["base_python"] == "py" + PROJECT["requires-python"].removeprefix(">=").replace(".", "")


def installs_the_namesake(text):
    """A command gives pip the name with no URL, or a list of dependencies holds it."""
    commands = re.findall(r"\b(?:pip[3x]? install|(?:uv|poetry) add|uv tool install) ([^`\n&;|#]*)", text)
    lists = re.findall(r"(?:dependencies|requires) = \[(.*?)\]$", text, re.MULTILINE | re.DOTALL)
    return any(
        re.search(r"""(?:^|[\s"'])trtcheck(?![\w/-]|\.\w|(?:\[[^]]*\])? ?@)""", words, re.IGNORECASE)
        for words in commands + lists
    )


@pytest.mark.parametrize(
    ("text", "is_namesake"),
    [
        ("pip install trtcheck", True),
        ("Run `pip install -U 'trtcheck[cuda]'`.", True),
        ("Run pip install trtcheck.", True),
        ("uv add pytest trtcheck==0.1", True),
        ('dependencies = [\n  "trtcheck>=0.1",\n]', True),
        ("pip install . && trtcheck demo", False),
        ('pip install "/path/to/trtcheck[cuda]"', False),
        ('pip install "trtcheck[cuda] @ git+https://YOUR-HOST/trtcheck.git"', False),
    ],
)
def test_the_search_for_the_bare_name(text, is_namesake):
    assert installs_the_namesake(text) == is_namesake


def test_no_instruction_installs_the_namesake():
    patterns = ("README.md", "tox.ini", ".ci/*", "docs/*.md", "docs/*.yml", "benchmarks/**/*.py", "trtcheck/**/*.py")
    files = [path for pattern in (*patterns, "trtcheck/report/templates/*") for path in ROOT.glob(pattern)]
    assert len(files) > 100
    assert [path for path in files if installs_the_namesake(path.read_text(encoding="utf-8"))] == []


@pytest.mark.parametrize("page", ["README.md", "docs/installing.md", "docs/nightly.yml"])
def test_the_namesake_is_warned_of(page):
    assert re.search(r"on PyPI is (an )?unrelated", (ROOT / page).read_text(encoding="utf-8"))


def test_the_workflow_installs_from_a_path_with_actions_that_run_on_node_24():
    workflow = (ROOT / "docs/nightly.yml").read_text(encoding="utf-8")
    (command,) = re.findall(r"run: pip install (.*)", workflow)
    assert [word for word in shlex.split(command) if "trtcheck" in word] == ["/path/to/trtcheck[cuda]"]
    first = {"checkout": 5, "setup-python": 6, "cache": 5, "upload-artifact": 6}
    used = re.findall(r"uses: actions/([\w-]+)\S*@v(\d+)", workflow)
    assert {name for name, _ in used} == set(first)
    assert [name for name, major in used if int(major) < first[name]] == []


def test_the_jetson_recipe_pins_what_the_system_brought():
    page = (ROOT / "docs/installing.md").read_text(encoding="utf-8")
    (recipe,) = re.findall(r"(?ms)^## Jetson.*?^```text\n(.*?)^```", page)
    assert "--system-site-packages" in recipe and "pip install -c keep.txt ." in recipe
    (pattern,) = re.findall(r"grep -iE '(.*)' > keep.txt", recipe)
    kept = ["numpy==1.26.4", "onnxruntime-gpu==1.20.0", "tensorrt==10.3.0", "tensorrt_lean==10.3.0", "torch==2.5.0"]
    assert [line for line in [*kept, "onnx==1.17.0", "polygraphy==0.49.9"] if re.search(pattern, line)] == kept


def test_a_missing_tensorrt_may_be_the_systems(monkeypatch):
    monkeypatch.delenv(library.CHOICE, raising=False)
    for name in library.MODULES:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(LoadError, match=r"TensorRT is not installed.*--system-site-packages"):
        library.library.__wrapped__()


@pytest.mark.parametrize(
    ("packages", "rivals"),
    [
        (["onnxruntime-gpu", "tensorrt", "tensorrt-cu13"], []),
        (["onnxruntime", "onnxruntime-gpu"], ["onnxruntime and onnxruntime-gpu"]),
        (["tensorrt-cu12", "tensorrt-cu13"], ["tensorrt-cu12 and tensorrt-cu13"]),
    ],
)
def test_doctor_names_packages_that_overwrite_each_other(cli, monkeypatch, packages, rivals):
    def version(name):
        if name not in packages:
            raise metadata.PackageNotFoundError(name)
        return "1"

    monkeypatch.setattr(metadata, "version", version)
    assert re.findall(r"(?m)^(.*) overwrite each other's", cli("doctor").text) == rivals
