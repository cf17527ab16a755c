"""The readers of users' files end quickly and with a message, whatever the file holds."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import models
from tests.config.test_discovery import FULL
from tests.plans import bounds
from trtcheck import Engine, TrtcheckError
from trtcheck.cases import formula, polygraphy
from trtcheck.cases.samples import SampleReader
from trtcheck.cli.demo.models import make_model
from trtcheck.config import emit
from trtcheck.config.discover import discover
from trtcheck.config.reading import tomllib
from trtcheck.core import files, tensors
from trtcheck.store import baselines, bundles, goldens, origins, reports

FROZEN = Path(__file__).parent / "frozen"
ROWS = np.ones((2, 8), np.float32)
MANY = settings(max_examples=300)


def reader_for(path):
    with Engine(path) as engine:
        return SampleReader(engine.profiles[0].signature, engine.profiles)


@pytest.fixture
def reader(plan):
    return reader_for(plan("m", models.dense(), models.ROWS))


def saved(save, *arguments, **arrays):
    save(file := io.BytesIO(), *arguments, **arrays)
    return file.getvalue()


@pytest.mark.parametrize(("name", "data"), [("a.npy", saved(np.savez, x=ROWS)), ("a.npz", saved(np.save, ROWS))], ids=["npy", "npz"])  # fmt: skip
def test_a_sample_is_read_by_its_content(reader, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    np.testing.assert_array_equal(reader.samples(tmp_path / name)[0]["x"], ROWS)


@pytest.mark.parametrize(
    ("axes", "low", "high", "given", "taken"),
    [
        ("n,3,h,w", [1, 3, 8, 8], [4, 3, 16, 16], (3, 9, 9), (1, 3, 9, 9)),
        ("1,3,8,8", [1, 3, 8, 8], [1, 3, 8, 8], (3, 8, 8), (1, 3, 8, 8)),
        ("batch,length", [1, 1], [8, 64], (5,), (1, 5)),
        ("length,batch,4", [1, 1, 4], [64, 8, 4], (5, 4), (5, 1, 4)),
        ("a,b", [1, 1], [8, 64], (5,), "not clear which axis it lacks. Save it with all of them, as [1,5] or [5,1]"),
        ("n,8", [2, 8], [4, 8], (8,), "No profile takes these inputs"),
    ],
)
def test_a_sample_gets_a_batch_axis_where_there_is_no_doubt(
    plan, check, configure, engines, axes, low, high, given, taken
):
    model = make_model(f"(float[{axes}] x) => (float[{axes}] y) {{ y = Tanh(x) }}")
    plan("m", model, {"x": bounds(low, high, high)}, fault="if (x == 42).all(): y += 1")
    np.save(engines / "s.npy", np.full(given, 42, np.float32))
    configure("samples = 's.npy'")
    wanted = taken if isinstance(taken, str) else f"x float32[{','.join(map(str, taken))}] (s.npy)"
    assert wanted in check("accuracy", examples=0).message


def archive_of_zeros(path, shape):
    """Only its header is true, so that writing it is quick. Unpacking would begin by allocating all of it."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        file.write(bytes(1 << 20))


def sparse(path, size):
    with path.open("wb") as file:
        file.truncate(size)


CONFIG = "[engines.m]\n"
SAMPLED = CONFIG + "samples = 's.*'"
BEYOND = {
    "deep arrays": ("plugins = " + "[" * 10**5 + "]" * 10**5, None, "nested over 32 levels"),
    "deep tables": ("a = " + "{a = " * 40 + "1" + "}" * 40, None, "nested over 32 levels"),
    "a long key": ("a" + ".a" * 10**6 + " = 1", None, "nested over 32 levels"),
    "a large file": ("#" * (files.TOML_BYTES + 1), None, "the limit is"),
    "a long number": ("defaults.examples = " + "9" * 10**5, None, "not valid TOML"),
    "an unknown home": ("[engines.z]\nengine = '~nobody9/m.engine'", None, "~nobody9/m.engine: does not exist"),
    "a long formula": (CONFIG + f"dims.n = '{'1+' * 10**5}1'", None, "the limit is 1000"),
    "a deep formula": (CONFIG + f"dims.n = '{'(' * 450}1{')' * 450}'", None, "dims.n"),
    "a power": (CONFIG + "dims.n = '9**9**9**9'", None, "dims.n"),
    "a packed sample": (SAMPLED, lambda at: archive_of_zeros(at / "s.npz", (10**9, 8)), "No profile takes"),
    "a large sample": (SAMPLED, lambda at: sparse(at / "s.npy", files.SAMPLE_BYTES + 1), "over the limit"),
    "a large JSON sample": (SAMPLED, lambda at: sparse(at / "s.json", files.JSON_BYTES + 1), "the limit is"),
    "a deep JSON sample": (SAMPLED, lambda at: (at / "s.json").write_text("[" * 10**6), "s.json: "),
}
CAPPED = """
import resource, sys
from pathlib import Path
from trtcheck import TrtcheckError
from trtcheck.config.discover import discover
from trtcheck.cases.samples import find_samples
from trtcheck.session.loaded import LoadedEngine

resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for folder in sorted(Path(sys.argv[1]).iterdir()):
    try:
        engine = LoadedEngine(discover([folder])[-1])
        engine.valid_inputs(0)
        for path in find_samples(engine.target)[0]:
            engine.own_samples(str(path))
        print(folder.name, "was read", sep=": ")
    except TrtcheckError as error:
        print(folder.name, " ".join(str(error).split()), sep=": ")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_files_beyond_the_limits_are_refused_under_a_cap_on_memory_and_time(plan, engines):
    for name, (text, make, _) in BEYOND.items():
        folder = plan(f"{name}/m", models.dense(), models.ROWS).parent
        (folder / "trtcheck.toml").write_text(text)
        if make:
            make(folder)
    done = subprocess.run([sys.executable, "-c", CAPPED, engines], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    messages = dict(line.split(": ", 1) for line in done.stdout.splitlines())
    for name, (*_, wanted) in BEYOND.items():
        assert wanted in messages[name] and f"{name}/" in messages[name] and len(messages[name]) < 2000, messages[name][
            :1000
        ]


def test_a_sample_that_unpacks_beyond_the_limit_is_refused_although_a_profile_takes_it(plan, tmp_path):
    reader = reader_for(plan("m", models.dense(), {"x": bounds([1, 8], [1, 8], [10**9, 8])}))
    archive_of_zeros(tmp_path / "s.npz", (10**9, 8))
    with pytest.raises(TrtcheckError, match=r"s.npz: is not read, since it unpacks to"):
        reader.samples(tmp_path / "s.npz")


@pytest.mark.parametrize(
    "make", [lambda path: path.write_text("[" * 10**6), lambda path: sparse(path, 1 << 30), os.mkfifo]
)
def test_a_stored_file_beyond_the_limits_is_refused(tmp_path, make):
    make(tmp_path / "report.json")
    with pytest.raises(TrtcheckError, match=r"report.json: is damaged \(it (is nested|has 1|is no regular)"):
        reports.read_report(tmp_path)


FULL_DISK = """
import errno, tempfile
def full(*arguments, **options):
    raise OSError(errno.ENOSPC, "No space left on device")
def pytest_{}():
    tempfile.TemporaryFile = tempfile.TemporaryDirectory = full
"""


@pytest.mark.parametrize("hook", ["sessionstart", "runtest_setup"])
def test_a_full_temporary_folder_is_named(recorded, run_pytest, tmp_path, hook):
    (tmp_path / "conftest.py").write_text(FULL_DISK.format(hook))
    done = run_pytest("-k", "golden", "-s")
    assert done.code == 1 and "No space left on device). Free some space there, or set TMPDIR" in done.text


SCALARS = st.one_of(
    st.booleans(),
    st.integers(),
    st.sampled_from([0, -1, 2**63, 10**30]),
    st.floats(),
    st.text(max_size=6),
    st.sampled_from(["~nobody9/x", "a:b", "\0", "..", "/", "*", "[", "x" * 300, "fp16"]),
)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2), max_leaves=4)  # fmt: skip


@st.composite
def altered(draw, document, values=VALUES):
    """With one part of it replaced or left out."""
    if not (isinstance(document, dict | list) and document) or draw(st.integers(0, 7)) == 7:
        return draw(values)
    copy, key = (
        document.copy(),
        draw(st.sampled_from(list(document) if isinstance(document, dict) else range(len(document)))),
    )
    if draw(st.integers(0, 7)) == 7:
        del copy[key]
    else:
        copy[key] = draw(altered(document[key], values))
    return copy


@st.composite
def scratched(draw, data):
    """With a few of its bytes replaced."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data = data[:start] + draw(st.binary(max_size=3)) + data[start + draw(st.sampled_from([0, 1, 1, 2, 9999])) :]
    return data


def as_toml(document):
    return "\n".join(emit.line(value, key) for key, value in document.items()) if isinstance(document, dict) else "?"


@contextlib.contextmanager
def read_or_named(path):
    try:
        yield
    except TrtcheckError as error:
        assert path.name in str(error) or path.parent.name in str(error)


@MANY
@given(data=scratched(FULL.encode()) | altered(tomllib.loads(FULL)).map(as_toml).map(str.encode))
def test_any_configuration(engines, data):
    (engines / "modèle fp16.plan").touch()
    (path := engines / "trtcheck.toml").write_bytes(data)
    with read_or_named(path):
        assert discover([engines])


@MANY
@given(
    st.text()
    | st.lists(st.sampled_from([*"ab019+-*/()%. \n\0", "//", "**", "9" * 400, "if"]), max_size=12).map("".join)
)
def test_any_formula(text):
    if (names := formula.names_in(text)) is not None:
        assert type(formula.evaluate(text, dict.fromkeys(names, 3))) is int


SAMPLES = {
    "s.npy": saved(np.save, ROWS),
    "s.npz": saved(np.savez_compressed, x=ROWS),
    "plain.npz": saved(np.savez, x=ROWS),
    "s.safetensors": tensors.encode({"x": ROWS}),
    "s.json": polygraphy.encode_inputs([{"x": ROWS}]),
}


def as_json(document):
    return altered(document, VALUES | st.none()).map(json.dumps).map(str.encode)


@pytest.mark.parametrize("name", SAMPLES)
@MANY
@given(data=st.data())
def test_any_sample(reader, tmp_path, name, data):
    contents = scratched(SAMPLES[name]) | (as_json(json.loads(SAMPLES[name])) if name == "s.json" else st.nothing())
    (path := tmp_path / name).write_bytes(data.draw(contents))
    with read_or_named(path):
        assert all(case["x"].dtype == np.float32 for case in reader.samples(path))


STORED = {
    "v2/golden/m/manifest.json": lambda folder: goldens.read(folder.parent, "m"),
    "v1/golden/m/timings-Double-GPU.json": lambda folder: baselines.read(folder.parent, "m", "Double GPU"),
    "v4/golden/m/origin.json": lambda folder: origins.FORMAT.read(folder / "origin.json"),
    "v3/bundle/bundle.json": bundles.read,
    "v1/report.json": reports.read_report,
}


@pytest.mark.parametrize("name", STORED)
@settings(max_examples=150)
@given(data=st.data())
def test_any_manifest(tmp_path, name, data):
    if not (path := tmp_path / name).exists():
        shutil.copytree((FROZEN / name).parent, path.parent)
    whole = (FROZEN / name).read_bytes()
    path.write_bytes(data.draw(scratched(whole) | as_json(json.loads(whole))))
    with read_or_named(path):
        assert STORED[name](path.parent)
