"""The whole product on real TensorRT."""

import re
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests import models
from tests.narrowing import narrowed
from tests.neighbour import neighbour
from tests.plans import bounds
from trtcheck import Engine, Reference, assert_matches
from trtcheck.cli.demo import models as demo
from trtcheck.cli.demo.models import make_model, weights

pytestmark = pytest.mark.gpu
SCATTER = make_model(
    "(float[8] x, int64[2] i, float[2] u) => (float[8] y) { a = Neg(x)  y = ScatterElements(a, i, u) }"
)


@pytest.fixture
def fleet(plan):
    plan("profiles", models.dense(), models.ROWS, models.MORE_ROWS)
    plan("half", narrowed(demo.encoder(), "float16"), models.TOKENS)
    plan("brain", narrowed(models.dense(), "bfloat16"), models.ROWS)
    plan("shape_tensor", models.expander(), {"size": bounds([1, 1], [2, 3], [5, 7])})
    plan("sometimes_empty", demo.detector(), models.ANCHORS)
    plan("altered", models.dense(seed=1), models.MORE_ROWS, reference=models.dense())


@pytest.mark.parametrize("words", [(), ("-n", "4")], ids=["serial", "parallel"])
def test_honest_engines_pass_and_an_altered_one_fails_with_a_shrunk_case(fleet, run_pytest, words):
    done = run_pytest(*words)
    print(done.text)
    outcomes = done.outcomes()
    skipped = {test for test in outcomes if test.startswith(("golden", "timing"))}
    skipped |= {"batch[shape_tensor-p0]", "batch[sometimes_empty-p0]", "cuda_graph[sometimes_empty-p0]"}
    skipped.add("sequence[altered-p0]")
    failed = {"accuracy[altered-p0]"}
    assert len({test.partition("[")[2] for test in outcomes}) == 7 and skipped | failed <= set(outcomes)
    assert outcomes == {
        test: "failed" if test in failed else "skipped" if test in skipped else "passed" for test in outcomes
    }
    assert "call 1   x float32[8,8] normal" in done.failures()["accuracy[altered-p0]"]
    assert "empty reached, single reached" in done.text


def damage(path, index):
    """TensorRT-RTX keeps its kernels as source in the plan. This one then stores at another index."""
    data, count = re.subn(rb"(__v4\)\[)0 \+ \(__v9 \* 1\)", rb"\g<1>" + index.ljust(14), path.read_bytes())
    assert count, "The plan holds no kernel source to damage."
    path.write_bytes(data)


@pytest.mark.rtx
def test_a_kernels_stray_write_and_illegal_address_are_caught_and_the_run_goes_on(plan, run_pytest, tmp_path):
    damage(plan("a_stray", SCATTER), b"__v9 + 8")
    damage(plan("b_illegal", SCATTER), b"(__v9+9)<<36")
    plan("c_honest", models.dense(), models.ROWS)
    (tmp_path / "conftest.py").write_text("from trtcheck.failures import shrink\nshrink._REPEATS = 1\n")
    done = run_pytest("-k", "accuracy")
    print(done.text)
    assert "wrote out of bounds of 'y'" in done.failures()["accuracy[a_stray-p0]"]
    assert re.search("caused a CUDA error.*illegal memory access", done.failures()["accuracy[b_illegal-p0]"], re.DOTALL)
    assert done.outcomes()["accuracy[c_honest-p0]"] == "passed"


def test_a_failure_reproduces_under_replay_its_script_and_polygraphy_and_is_located(
    plan, check, cli, engines, configure, tmp_path
):
    plan("m", demo.classifier(), models.IMAGES).rename(honest := tmp_path / "honest.engine")
    plan("source", demo.classifier(damage=0.01), models.IMAGES).rename(engines / "m.engine")
    configure("build_from = 'source.onnx'")
    folder = tmp_path / check("accuracy").bundle
    setting, _, *words = shlex.split((folder / "README.txt").read_text().splitlines()[-1])
    polygraphy = [
        "env",
        setting,
        sys.executable,
        "-c",
        "import sys; from polygraphy.tools._main import main; sys.exit(main())",
    ]
    commands = [
        [*polygraphy, *words],
        [*polygraphy, words[0], honest, *words[2:]],
        [sys.executable, "repro.py"],
        [sys.executable, "repro.py", honest],
    ]
    running = [
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        for command in commands
    ]
    assert cli("replay", folder).code == 1
    texts = [process.communicate()[0] for process in running]
    assert [process.returncode for process in running] == [1, 0, 1, 0], texts
    assert "Difference exceeds tolerance" in texts[0] and "relative error" in texts[2]
    assert "has 1 of 7 nodes:\n  Conv, which makes 'c'" in cli("locate", folder).text


def test_goldens_and_timings_are_recorded_and_rebuilt_engines_match(plan, check, cli, engines):
    plan("m", narrowed(models.dense(), "float16"), models.ROWS)
    assert check("golden", update_golden=True).outcome == "passed"
    assert cli("build", engines, "--out", "new").code == 0
    (engines.parent / "new/m.engine").replace(engines / "m.engine")
    assert check("golden").outcome == "passed"
    # Other tests may share the GPU, and then no baseline is kept. The times are taken all the same.
    assert {timing.method for timing in check("timing", update_timings=True).speed.timings} == {"queued", "graph"}


def test_nvml_shows_a_neighbour_and_no_baseline_is_recorded(plan, check, golden):
    plan("m", models.doubler(), {"x": bounds([4, 8])})
    with neighbour():
        result = check("timing", update_timings=True)
    assert "no baseline was recorded, since another process keeps the GPU" in result.message
    assert not golden.exists()


def test_the_reference_uses_the_cuda_provider_with_tf32_off(plan):
    path = plan("m", models.dense(), models.ROWS).with_suffix(".onnx")
    fast, plain = Reference(path), Reference(path, device="cpu")
    assert "CUDA provider" in fast.runtime and plain.runtime.endswith("CPU")
    inputs = {"x": np.random.default_rng(0).standard_normal((256, 8), np.float32)}
    np.testing.assert_allclose(fast.run(inputs)["y"], plain.run(inputs)["y"], atol=1e-5)


def test_the_demo_runs_on_tensorrt(cli):
    done = cli("demo")
    assert done.code == 0 and "engines on TensorRT" in done.text, done.text


def test_with_the_cuda_reference_a_mask_that_is_read_by_position_is_never_too_short(plan, check):
    plan("m", models.indexed_mask(), models.MASKED_ROWS)
    result = check("accuracy")
    assert (result.outcome, list(result.counts)) == ("passed", ["ok"]) and "CUDA" in result.reference


def test_both_sides_of_an_if_are_taken(plan, check):
    def by_rate(seed):
        sides = "then_branch = t () => (float[2,6] p) { p = MatMul(x, w) }, else_branch = e () => (float[2,6] q) { q = MatMul(x, v) }"
        text = f"(float[2,8] x, int64 sr) => (float[2,6] y) {{ c = Equal(sr, rate)  y = If (c) <{sides}> }}"
        return make_model(text, rate=16000, w=weights(seed, 8, 6), v=weights(1, 8, 6))

    plan("m", by_rate(0), {})
    result = check("accuracy")
    assert (result.outcome, result.coverage.unexercised) == ("passed", [])
    plan("m", by_rate(2), {}, reference=by_rate(0))
    assert "'y' is wrong" in check("accuracy").message


def test_build_reads_weights_behind_a_model_caches_links(plan, cli, engines, tmp_path):
    plan("m", models.dense(), models.ROWS, reference=None)
    (blobs := tmp_path / "blobs").mkdir()
    onnx.save(models.dense(), blobs / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    for name in ("m.onnx", "m.data"):
        (engines / name).symlink_to((blobs / name).rename(blobs / name[-1]))
    done = cli("build", "engines", "--out", "new")
    assert done.code == 0, done.text
    x = {"x": weights(3, 4, 8)}
    with Engine(tmp_path / "new/m.engine") as engine:
        assert_matches(engine.context().run(x), Reference(tmp_path / "new/m.onnx"), x)
