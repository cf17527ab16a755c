"""Finding engines, pairing them with ONNX files, and reading trtcheck.toml."""

from unittest.mock import Mock

import pytest

from trtcheck.config import emit, matching
from trtcheck.config.discover import discover, in_folder
from trtcheck.core import ConfigError


def touch(folder, files):
    for name in files.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(
    ("files", "pairs"),
    [
        (
            "a.engine a.onnx B.PLAN B.ONNX deep/er/c.Trt deep/er/c.onnx",
            {"a": "a.onnx", "B": "B.ONNX", "c": "deep/er/c.onnx"},
        ),
        (
            "model.fp16.engine model_fp16.plan model.onnx",
            {"model.fp16": "model.onnx", "model_fp16": "model.onnx"},
        ),
        ("m.fp16.engine m.onnx m_fp16.onnx", {"m.fp16": "m_fp16.onnx"}),
        ("m.onnx_b1_gpu0_fp16.engine m.onnx", {"m.onnx_b1_gpu0_fp16": "m.onnx"}),
        ("m_large.engine m.onnx", {"m_large": None}),
        ("plans/yolo.engine onnx/yolo.onnx", {"yolo": "onnx/yolo.onnx"}),
        ("a/model.engine a/model.onnx b/model.engine", {"a.model": "a/model.onnx", "b.model": None}),
        ("m.engine m.plan m.onnx", {"m.engine": "m.onnx", "m.plan": "m.onnx"}),
        (
            "net/1/model.plan net/2/model.plan net/3/model.onnx",
            {"net_v1": "net/3/model.onnx", "net_v2": "net/3/model.onnx"},
        ),
        (
            "net_trt/1/model.plan net_onnx/1/model.onnx other/1/model.onnx",
            {"net_trt_v1": "net_onnx/1/model.onnx"},
        ),
        ("a.eng a.onnx b.trtmodel b.onnx", {"a": "a.onnx", "b": "b.onnx"}),
        ("yolov7-fp16-1x8x8.engine yolov7.onnx yolov7-tiny.onnx", {"yolov7-fp16-1x8x8": "yolov7.onnx"}),
        (
            "n_sm_86.plan n_trt10.3.plan n-bs-4_rtx4090.plan n.onnx",
            dict.fromkeys(("n_sm_86", "n_trt10.3", "n-bs-4_rtx4090"), "n.onnx"),
        ),
        ("net/1/model_sm86.plan net/1/model.onnx", {"model_sm86": "net/1/model.onnx"}),
        ("net/1/model.plan net/1/model.onnx/model.onnx", {"net_v1": "net/1/model.onnx/model.onnx"}),
        ("net/1/model.plan net.onnx other.onnx", {"net_v1": "net.onnx"}),
        ("m.engine .cache/x.engine ._m.engine", {"m": None}),
    ],
)
def test_names_and_pairs(engines, files, pairs):
    touch(engines, files)
    found = {
        target.name: target.reference and target.reference.relative_to(engines).as_posix()
        for target in discover([engines])
    }
    assert found == pairs


def test_an_ambiguous_pair_is_not_guessed(engines):
    touch(engines, "m.engine old/m.onnx new/m.onnx")
    (target,) = discover([engines])
    assert target.ambiguous and target.reference is None
    assert "old/m.onnx" in target.no_reference and "new/m.onnx" in target.no_reference


def test_links_are_followed_once_and_folders_may_overlap(engines):
    touch(engines, "sub/m.engine")
    (engines / "sub" / "loop").symlink_to(engines)
    assert [target.name for target in discover([engines, engines])] == ["m"]


@pytest.mark.parametrize(
    ("files", "folder", "message"),
    [
        ("", "gone", "does not exist"),
        ("", ".", "No engines in"),
        ("m.onnx", ".", "as a candidate"),
        ("m.engine", "m.engine", "is a file"),
    ],
)
def test_no_engines_is_an_error(engines, files, folder, message):
    touch(engines, files)
    with pytest.raises(ConfigError, match=message):
        discover([engines / folder])


FULL = """
[defaults]
examples = 7

[engines.encoder]
engine = "modèle fp16.plan"
onnx = "sub/encoder.onnx"
precision = "fp16"
samples = "samples/*.npz"
plugins = ["libsystem.so", "my.module", "ops.py"]

[[engines.encoder.profiles]]
input_ids = { min = [1, 1], opt = [4, 64], max = [8, 256] }

[engines.encoder.inputs.input_ids]
range = [0, 9007199254740993]

[engines.encoder.dims]
height = { multiple_of = 32 }
total = "past + sequence"

[engines.encoder.outputs."boxes:0"]
compare = "unordered"
"""


@pytest.mark.parametrize("encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_full_configuration(engines, encode):
    (engines / "modèle fp16.plan").touch()
    (engines / "trtcheck.toml").write_bytes(encode(FULL))
    (target,) = discover([engines])
    settings = target.settings
    assert (target.name, target.engine.name, target.reference) == (
        "encoder",
        "modèle fp16.plan",
        engines / "sub/encoder.onnx",
    )
    assert (settings.examples, settings.precision) == (7, "fp16")
    assert settings.plugins == ("libsystem.so", "my.module", str(engines / "ops.py"))
    assert settings.profiles[0]["input_ids"].opt == (4, 64)
    assert settings.inputs["input_ids"].range == (0, 2**53 + 1)
    assert (settings.dims["height"].multiple_of, settings.dims["total"]) == (32, "past + sequence")
    (engines / "trtcheck.toml").write_text("\n".join(emit.table("encoder", settings)), encoding="utf-8")
    assert discover([engines])[0].settings == settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[engines.encoder", "not valid TOML"),
        ("[engine.encoder]", "Did you mean 'engines'"),
        ("[engines.encodr]", "matches no engine. Did you mean 'encoder'"),
        (
            "[engines.encoder]\npresicion = 'fp16'",
            "engines.encoder has no key 'presicion'. Did you mean 'precision'",
        ),
        ("[engines.encoder]\nprecision = 'FP16'", "Did you mean 'fp16'"),
        ("[defaults]\nonnx = 'x.onnx'", "defaults has no key 'onnx'"),
        ("[defaults]\nexamples = -1", "defaults.examples must be 0 or more"),
        ("[defaults]\nexamples = true", "must be a whole number"),
        ("[defaults]\ntiming_threshold = nan", "timing_threshold must be a finite number"),
        ("engines = 3", "engines must be a table"),
        ("[engines.encoder]\ninputs.x.range = [1]", "must have 2 entries"),
        ("[engines.encoder]\ninputs.x.range = [2, 1]", r"must be \[lowest, highest\]"),
        ("[engines.encoder]\nprofiles = [{ x = { min = [1] } }]", "needs the key 'max'"),
        ("[engines.encoder]\nprofiles = [{ x = { min = [3], max = [2] } }]", "min <= opt <= max"),
        ("[engines.encoder]\ndims.h = { multiple = 2 }", "Did you mean 'multiple_of'"),
        ("[engines.encoder]\nadjust = 'cases.py'", "cases.py:function"),
        ("[defaults]\nexamples = '5'", "must be a whole number, not '5'"),
        ("[defaults]\nexamples = 2.5", "must be a whole number, not 2.5"),
        ("[defaults]\nallow_host_code = 'no'", "must be true or false"),
        ("[defaults]\nmemory_budget_mb = inf", "must be a finite number"),
        ("[defaults]\nplugins = 3", "defaults.plugins must be a list"),
        ("[defaults]\nplugins = [3]", "defaults.plugins must be a string"),
        ("[engines.encoder]\ndims.h = 3", "dims.h must be a string"),
        ("[engines.encoder]\ndims.h.min = -1", "dims.h.min must be 0 or more"),
        ("[engines.encoder]\ninputs.x = 3", "inputs.x must be a table"),
        ("[engines.encoder]\ninputs.x.range = [1, 2, 3]", "must have 2 entries, not 3"),
        ("[engines.encoder]\ninputs.x.range = [0, 'one']", "range must be a number, not 'one'"),
        (
            "[engines.encoder]\ninputs.'a.b'.kind = 'masks'",
            "inputs.\"a.b\".kind cannot be 'masks'. Did you mean 'mask'",
        ),
        ("[engines.encoder]\nprofiles = [{ x = { min = [1], mx = [2] } }]", "no key 'mx'. Did you mean 'max'"),
    ],
)
def test_a_wrong_configuration_names_the_file_and_the_key(engines, text, message):
    touch(engines, "encoder.engine")
    (engines / "trtcheck.toml").write_text(text)
    with pytest.raises(ConfigError, match=f"trtcheck.toml: .*{message}"):
        discover([engines])


def test_the_work_on_names_grows_with_the_engines_and_not_with_their_square(engines, monkeypatch):
    count = 40
    touch(engines, " ".join(f"net{number}_fp16.engine onnx/net{number}.onnx" for number in range(count)))
    (engines / "trtcheck.toml").write_text("".join(f"[engines.net{number}_fp16]\n" for number in range(count)))
    monkeypatch.setattr(matching, "name_parts", splits := Mock(wraps=matching.name_parts))
    monkeypatch.setattr("trtcheck.config.discover.in_folder", spellings := Mock(wraps=in_folder))
    assert all(target.name == f"{target.reference.stem}_fp16" for target in discover([engines]))
    assert splits.call_count < 10 * count and spellings.call_count < 10 * count
