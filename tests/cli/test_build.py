"""trtcheck build, with the double's builder. runtimes/test_bindings.py has the real one."""

import json
import re
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests import models
from tests.goldens import snapshot
from tests.narrowing import narrowed
from trtcheck.building.modelopt import _calls
from trtcheck.building.old import OldEngine
from trtcheck.building.recipe import Recipe
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.config.discover import discover
from trtcheck.config.trtexec import Command
from trtcheck.session.worker import Worker

SHAPES = "--minShapes=x:1x8 --optShapes=x:4x8 --maxShapes=x:16x8"
LOG = "&&&& {} TensorRT.trtexec [TensorRT v101601] [b11] # /usr/src/tensorrt/bin/trtexec --onnx=/w/m.onnx {}\n"


def heavy():
    return make_model(
        "(float[n,8] x) => (float[n,6] y) { a = MatMul(x, w)  b = Tanh(a)  c = MatMul(b, u)  y = MatMul(c, v) }",
        w=weights(0, 8, 200),
        u=weights(1, 200, 200),
        v=weights(2, 200, 6),
    )


def header_of(path):
    return json.loads(path.read_bytes()[12:].partition(b"\0")[0])


def row(text, name):
    return re.search(rf"(?m)^  {re.escape(name)} +(.*)", text)[1].split("  ")[0]


@pytest.fixture
def logged(engines, configure):
    def write(flags, model=None, settings=""):
        onnx.save(model or models.dense(), engines / "m.onnx")
        text = LOG.format("RUNNING", flags) + LOG.format("PASSED", flags)
        (engines / "build.log").write_text(text)
        configure(f"engine = 'm.engine'\n{settings}\nbuild.trtexec = 'build.log'")

    return write


@pytest.fixture
def eleven(monkeypatch, worker):
    """A TensorRT with no precision flags."""
    monkeypatch.setenv("DOUBLE_VERSION", "11.1.0.double")
    worker.close()
    yield
    worker.close()


@pytest.fixture
def built(cli, tmp_path):
    def run(*words, source="engines", out="new"):
        done = cli("build", source, "--out", out, *words)
        assert done.code == 0, done.text
        done.header, (done.target,) = header_of(tmp_path / out / "m.engine"), discover([tmp_path / out])
        return done

    return run


def test_a_log_gives_the_builder_its_settings_and_the_next_rebuild_too(logged, built, outcomes, engines):
    logged(
        f"--fp16 {SHAPES} --builderOptimizationLevel=5 --memPoolSize=workspace:2G,tacticSharedMem:48K --sparsity=enable "
        "--hardwareCompatibilityLevel=ampere+ --outputIOFormats=fp16:chw --useCudaGraph --saveEngine=/w/m.engine"
    )
    before, done = snapshot(engines), built()
    assert done.header["built"] == {
        "avg_timing_iterations": 8,
        "builder_optimization_level": 5,
        "flags": ["FP16", "SPARSE_WEIGHTS", "TF32"],
        "hardware_compatibility_level": "AMPERE_PLUS",
        "pools": {"WORKSPACE": 2 << 30, "TACTIC_SHARED_MEMORY": 48 << 10},
    }
    assert done.header["profiles"] == [{"x": {"min": [1, 8], "opt": [4, 8], "max": [16, 8]}}]
    assert "fp16 from engines/build.log" in done.text and "See the notes" not in done.text
    assert done.target.settings.precision == "fp16" and snapshot(engines) == before
    assert built(source="new", out="newer").header == done.header
    assert outcomes("newer", "signature", "accuracy") == {"signature": "passed", "accuracy": "passed"}


def test_a_dry_run_shows_each_setting_with_its_origin_and_needs_no_tensorrt(logged, cli, tmp_path, monkeypatch, worker):
    logged(f"--fp16 {SHAPES} --builderOptimizationLevel=5 --safe --timingCacheFile=t.cache --maxTactics=3")
    before, text = snapshot(tmp_path), cli("build", "engines", "--dry-run").text
    assert re.search(r"precision +fp16 +engines/build.log", text) and row(text, "--builderOptimizationLevel") == "5"
    assert row(text, "conversion") == "the builder's fp16 flag" and row(text, "profile 0") == "x [1,8] / [4,8] / [16,8]"
    refused = ["--safe", "--timingCacheFile=t.cache", "--maxTactics=3"]
    assert re.findall("Not honoured: (.*?), since", text) == refused
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if not entry.endswith("double")])
    worker.close()
    done = cli("build", "engines", "--dry-run")
    worker.close()
    assert done.code == 0 and "TensorRT is not installed" in done.text and "or else Model Optimizer" in done.text
    assert snapshot(tmp_path) == before and cli("build", "engines").code == 4


def test_a_missing_model_optimizer_is_explained_and_nothing_is_built(logged, cli, eleven, tmp_path):
    logged(f"--fp16 {SHAPES}")
    done = cli("build", "engines", "--out", "new")
    assert done.code == 1 and "has no fp16 flag" in done.text
    assert "pip install 'nvidia-modelopt[onnx]>=0.43'" in done.text
    wrong = cli("build", "engines", "--out", "new", "--modelopt-python", sys.executable)
    assert wrong.code == 1 and "has no Model Optimizer" in wrong.text and not (tmp_path / "new/m.engine").exists()
    assert cli("build", "engines", "--out", "new", "--modelopt-python", "nowhere").code == 4


@pytest.mark.modelopt
@pytest.mark.parametrize(("flags", "kind"), [("--fp16", "FLOAT16"), ("--bf16", "BFLOAT16"), ("--int8 --fp16", "INT8")])
def test_model_optimizer_converts_on_the_samples(logged, built, eleven, modelopt, engines, run_pytest, flags, kind):
    (engines / "rows").mkdir()
    for number in range(4):
        np.save(engines / f"rows/{number}.npy", weights(number, 16, 8) * 3)
    logged(f"{flags} {SHAPES}", heavy(), "samples = 'rows'")
    done = built("--modelopt-python", modelopt)
    assert "by Model Optimizer, calibrated on your samples" in done.text and done.header["built"]["flags"] == ["TF32"]
    converted = onnx.load(done.target.settings.build_from)
    assert done.target.settings.build_from.endswith("new/m.converted.onnx")
    types = [tensor.data_type for tensor in converted.graph.initializer]
    assert getattr(onnx.TensorProto, kind) in types and converted.graph.input[0].type.tensor_type.elem_type == 1
    assert run_pytest("-k", "accuracy or signature", folder="new").code == 0
    assert "Model Optimizer" not in built(source="new", out="newer").text


@pytest.mark.modelopt
def test_model_optimizer_is_calibrated_on_the_golden(plan, check, configure, built, modelopt):
    """On random inputs between -1 and 1 it would see no large value, and lower the first product too."""
    plan("m", models.dense(), models.ROWS)
    configure("inputs.x = { range = [-5000, 5000] }")
    assert check("golden", update_golden=True).outcome == "passed"
    configure("build.convert = 'autocast'")
    done = built("--modelopt-python", modelopt)
    kinds = {tensor.name: tensor.data_type for tensor in onnx.load(done.target.settings.build_from).graph.initializer}
    assert "calibrated on the golden's inputs" in done.text and (kinds["w"], kinds["v"]) == (1, 10)


def test_model_optimizer_gets_a_goldens_large_inputs_in_their_full_size(plan, check, tmp_path):
    model = make_model("(float[n,3,96,96] x) => (float[n,3,96,96] y) { y = Tanh(x) }")
    plan("m", model, {"x": models.bounds([1, 3, 96, 96], [2, 3, 96, 96], [3, 3, 96, 96])})
    assert check("golden", update_golden=True).outcome == "passed"
    (target,) = discover([tmp_path / "engines"])
    with Worker() as worker:
        calls = _calls(Recipe(target, Command(), OldEngine(target, tmp_path / "golden", worker), None))
    assert [call["x"].shape for call in calls[:3]] == [(rows, 3, 96, 96) for rows in (1, 2, 3)]


def test_the_golden_keeps_what_the_plan_reveals(logged, built, outcomes, engines, configure):
    model = make_model("(float[n,3,4,4] x) => (float[n,3,4,4] y) { y = Relu(x) }")
    flags = "--fp16 --shapes=x:2x3x4x4 --refit --profilingVerbosity=detailed --inputIOFormats=fp16:hwc8"
    logged(flags, model)
    first = built()
    assert outcomes("new", "golden", update_golden=True) == {"golden": "passed"}
    (engines / "m.engine").write_bytes(b"of an older TensorRT")
    configure("")
    second = built(out="newer")
    assert second.header["formats"] == first.header["formats"] == {"x": "HWC8", "y": "LINEAR"}
    assert first.header["built"].pop("avg_timing_iterations") == 8  # No plan reveals it.
    assert second.header["built"] == first.header["built"] and "REFIT" in second.header["built"]["flags"]
    assert outcomes("newer", "golden", strict=True) == {"golden": "passed"}


@pytest.mark.parametrize(
    ("header", "words"),
    [
        (
            {"fault": "y = y.astype('f2').astype('f4')"},
            "fp16, from its float32 outputs, which show only the digits of fp16",
        ),
        ({"weight_bytes": 85_000}, "fp16, from its size: the plan has 84 kB for 168 kB of float32 weights"),
        ({}, "tf32, from TensorRT's default, since nothing shows another"),
    ],
)
def test_a_precision_that_nothing_names_is_guessed_aloud(plan, check, built, engines, golden, header, words):
    plan("m", heavy(), models.ROWS, **header)
    assert check("golden", update_golden=True).precision_name == words[:4]
    manifest = golden / "m/manifest.json"  # An earlier release only assumed it.
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "precision": "tf32"}))
    (engines / "m.engine").write_bytes(b"of an older TensorRT")
    done = built()
    assert f"The precision is a guess: {words}" in done.text and "See the notes on m" in done.text
    assert ("FP16" in done.header["built"]["flags"]) == bool(header)


def test_a_size_that_settles_nothing_stops_the_build(plan, check, cli):
    plan("m", heavy(), models.ROWS, weight_bytes=45_000)
    assert check("golden", update_golden=True).outcome == "passed"
    done = cli("build", "engines", "--out", "new")
    assert done.code == 1 and "as an INT8" in done.text and "Set `precision`" in done.text


def test_the_size_of_a_plan_that_no_longer_loads_is_a_sign(engines, configure, cli):
    onnx.save(heavy(), engines / "m.onnx")
    (engines / "m.engine").write_bytes(bytes(100_000))
    configure("profiles = [{ x = { min = [1, 8], max = [4, 8] } }]")
    assert row(cli("build", "engines", "--dry-run").text, "precision") == "fp16"


def test_a_run_takes_the_precision_from_the_command(plan, configure, check):
    plan("m", models.dense(), models.ROWS)
    configure("build.trtexec = '--fp16'")
    assert check("accuracy").precision == "fp16 (from the trtexec command)"


@pytest.mark.parametrize("engine", ["m.engine", "candidate.onnx"])
def test_a_rebuilt_folder_needs_no_log(engines, configure, cli, outcomes, engine):
    for name in ("m.onnx", "candidate.onnx"):
        onnx.save(models.dense(), engines / name)
    (engines / "build.log").write_text(LOG.format("PASSED", "--shapes=x:4x8"))
    configure(f"engine = '{engine}'\nonnx = 'm.onnx'\nbuild.trtexec = 'build.log'")
    assert cli("build", "engines", "--out", "new").code == 0
    assert outcomes("new", "accuracy") == {"accuracy": "passed"}


def test_layers_that_were_held_in_float32_stay_so(logged, built):
    flags = "--precisionConstraints=obey --layerPrecisions=*:fp16,b:fp32,gone:fp32"
    logged(f"--fp16 {SHAPES} {flags}", settings="build_from = 'half.onnx'")
    onnx.save(narrowed(models.dense(), "float16"), "engines/half.onnx")
    done = built()
    graph = onnx.load(done.target.settings.build_from).graph
    assert "Not honoured: --layerPrecisions=gone:fp32" in done.text
    (tanh,) = (node for node in ir.from_proto(graph) if node.op_type == "Tanh")
    assert tanh.outputs[0].dtype == ir.DataType.FLOAT and tanh.inputs[0].producer().attributes["to"].value == 1


def test_a_node_that_is_not_there_is_an_error(logged, cli):
    logged(f"--fp16 {SHAPES}", settings="build.keep_float32 = ['aa']")
    assert "has no node 'aa'. Did you mean 'a'?" in cli("build", "engines", "--dry-run").text


def test_one_script_serves_all_engines(engines, cli, tmp_path):
    for name in ("a", "b", "c"):
        onnx.save(models.dense(), engines / f"{name}.onnx")
        (engines / f"{name}.engine").write_bytes(b"old")
    lines = (
        f"trtexec --onnx={name}.onnx --saveEngine={name}.engine {SHAPES} {flag}"
        for name, flag in (("a", "--fp16"), ("b", ""))
    )
    (tmp_path / "all.sh").write_text("\n".join(lines))
    done = cli("build", "engines", "--out", "new", "--trtexec", "all.sh")
    assert done.code == 1 and "Built 2 of 3. Failed: c." in done.text
    assert [header_of(tmp_path / f"new/{name}.engine")["built"]["flags"] for name in "ab"] == [
        ["FP16", "TF32"],
        ["TF32"],
    ]


def test_the_file_that_the_command_read_is_built_and_comes_along(engines, configure, built, tmp_path):
    onnx.save(models.dense(), engines / "m.onnx")
    onnx.save(narrowed(models.dense(), "float16"), engines / "lowered.onnx")
    configure(f"engine = 'm.engine'\nbuild.trtexec = 'trtexec --onnx=/elsewhere/lowered.onnx {SHAPES}'")
    target = built().target
    assert target.settings.build_from == str(tmp_path / "new/lowered.onnx") and (tmp_path / "new/lowered.onnx").exists()


def test_a_plugin_of_the_command_is_named_loaded_and_refused_if_untrusted(logged, built, cli, engines, tmp_path):
    (engines / "mine.py").write_text(f"open({str(tmp_path / 'loaded')!r}, 'w').close()")
    logged(f"{SHAPES} --staticPlugins=/opt/mine.py")
    refused = cli("build", "engines", "--out", "new", "--untrusted")
    assert refused.code == 1 and "untrusted run refuses" in refused.text and not (tmp_path / "loaded").exists()
    done = built()
    assert "runs engines/mine.py" in done.text and (tmp_path / "loaded").exists()
    assert done.target.settings.plugins == (str(tmp_path / "new/mine.py"),)


def test_the_users_command_runs_with_no_shell(plan, engines, configure, built, cli, tmp_path):
    old = plan("m", models.dense(), models.ROWS)
    (engines / "make.py").write_text("import shutil, sys\nprint(sys.argv[1:3])\nshutil.copy('m.engine', sys.argv[3])")
    configure(f"build.command = ['{sys.executable}', 'make.py', '$(touch x); *', '--onnx={{onnx}}', '{{engine}}']")
    assert "untrusted run refuses" in cli("build", "engines", "--out", "new", "--untrusted").text
    assert "--onnx=/" not in cli("build", "engines", "--dry-run").text
    (engines / "make.py").chmod(0o755)
    done = built()
    assert (tmp_path / "new/make.py").stat().st_mode == (engines / "make.py").stat().st_mode
    assert f"['$(touch x); *', '--onnx={engines / 'm.onnx'}']" in done.text and not (engines / "x").exists()
    assert done.target.engine.read_bytes() == old.read_bytes() and (tmp_path / "new/make.py").exists()


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["nowhere", "{engine}"], "nowhere cannot be run"),
        ([sys.executable, "-c", "exit(3)", "{engine}"], "exited with 3"),
        ([sys.executable, "-c", "pass", "{engine}"], "wrote no {engine}"),
        (["true"], 'needs "{engine}"'),
    ],
)
def test_a_command_that_builds_nothing_fails(plan, configure, cli, tmp_path, words, error):
    plan("m", models.dense(), models.ROWS)
    configure(f"build.command = {json.dumps(words)}")
    done = cli("build", "engines", "--out", "new")
    assert done.code and error in done.text and not (tmp_path / "new/m.engine").exists()


def test_a_precision_that_the_files_types_rule_out_is_named(logged, built, engines):
    logged(SHAPES, settings="build_from = 'brain.onnx'\nprecision = 'fp16'")
    onnx.save(narrowed(models.dense(), "bfloat16"), engines / "brain.onnx")
    done = built()
    assert "Not honoured: fp16 from the configuration, since engines/brain.onnx is bf16 already" in done.text
    assert done.target.settings.precision == "bf16"


def test_an_earlier_conversion_gives_way_to_a_new_precision(logged, built, engines):
    logged(SHAPES, settings="build_from = 'm.converted.onnx'\nprecision = 'fp32'")
    onnx.save(narrowed(models.dense(), "float16"), engines / "m.converted.onnx")
    done = built()
    assert done.target.settings.build_from is None and done.header["built"]["flags"] == []


@pytest.mark.parametrize(("flags", "words"), [("--fp16", "the builder's fp16 flag"), ("", None)])
def test_one_half_precision_node_does_not_stand_for_the_flag(logged, cli, flags, words):
    nodes = "a = MatMul(x, w)  b = Cast <to = 10> (a)  c = Tanh(b)  y = Cast <to = 1> (c)"
    logged(f"{flags} {SHAPES}", make_model(f"(float[n,8] x) => (float[n,8] y) {{ {nodes} }}", w=weights(0, 8, 8)))
    text = cli("build", "engines", "--dry-run").text
    assert row(text, "conversion") == words if words else "conversion" not in text


def test_settings_with_no_effect_are_named(logged, cli):
    logged(f"--fp16 --fp8 --sparsity=force --layerPrecisions=a:fp32 {SHAPES}", settings="build.keep_float32 = 'a'\nbuild.command = ['mine', '{engine}']")  # fmt: skip
    named = re.findall("Not honoured: (.*?), since", cli("build", "engines", "--dry-run").text)
    assert named == ["--fp8", "--sparsity=force", "--layerPrecisions=a:fp32", "keep_float32"]


def test_a_flag_that_strong_types_or_the_users_command_leave_out_is_named(logged, cli):
    logged(f"--stronglyTyped --fp16 --refit {SHAPES}", settings="build.command = ['mine', '{engine}']")
    text = cli("build", "engines", "--dry-run").text
    assert re.findall("Not honoured: (.*?), since", text) == ["--fp16", "--refit"] and "\n  --refit" not in text


def test_a_dry_run_names_a_plugin_that_is_not_here(logged, cli):
    logged(f"{SHAPES} --staticPlugins=/opt/gone/libmine.so --plugins=libsystem.so")
    assert re.findall(r"The plugin (\S+) is not here", cli("build", "engines", "--dry-run").text) == [
        "/opt/gone/libmine.so"
    ]


def test_no_tf32_by_itself_gives_fp32(engines, configure, built):
    onnx.save(models.dense(), engines / "m.onnx")
    configure(f"engine = 'm.engine'\nbuild.trtexec = '--noTF32 {SHAPES}'")
    done = built()
    assert done.target.settings.precision == "fp32" and done.header["built"]["flags"] == []


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_half_precision_conversion_does_not_pass_for_a_quantized_one(logged, cli, engines, precision):
    logged(SHAPES, settings=f"build_from = 'm.converted.onnx'\nprecision = '{precision}'")
    onnx.save(narrowed(models.dense(), "float16"), engines / "m.converted.onnx")
    text = cli("build", "engines", "--dry-run").text
    assert row(text, "source") == "engines/m.onnx" and row(text, "conversion").startswith("Model Optimizer")


@pytest.mark.modelopt
def test_a_model_with_nothing_to_quantize_is_not_called_int8(logged, cli, modelopt, tmp_path):
    logged(f"--int8 {SHAPES}", make_model("(float[n,8] x) => (float[n,8] y) { y = Tanh(x) }"))
    done = cli("build", "engines", "--out", "new", "--modelopt-python", modelopt)
    assert done.code == 1 and "found nothing in engines/m.onnx to make int8" in done.text, done.text
    assert not (tmp_path / "new/m.engine").exists()


@pytest.mark.modelopt
def test_a_conversion_that_lowers_nothing_is_named(logged, built, eleven, modelopt):
    logged(f"--fp16 {SHAPES}", make_model("(float[n,8] x) => (float[n,8] y) { y = Mul(x, huge) }", huge=1e9))
    assert "Not honoured: fp16, since Model Optimizer left" in built("--modelopt-python", modelopt).text
