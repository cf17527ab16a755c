"""`known` entries, and `trtcheck accept`, which writes them."""

import numpy as np
import pytest

from tests import models
from trtcheck.cli.demo.models import make_model
from trtcheck.config.reading import read_config
from trtcheck.config.settings import Known

FROM_5_TO_9 = "if 5 <= len(x) <= 9: y *= 1.03\n"
ENTRY = "[[engines.m.known]]\ncheck = 'accuracy'\nreason = 'bug 7'\n"
NARROW = ENTRY + "output = 'y'\nsizes = { n = [5, 9] }\nerror = 0.05\n"
TWO = make_model("(float[n,8] x) => (float[n,8] y, float[n,8] z) { y = Tanh(x)  z = Sin(x) }")


def entries(engines):
    return read_config(engines / "trtcheck.toml").engines["m"].known


def test_it_is_an_expected_failure_in_every_view(plan, configure, run_inline, tmp_path):
    plan("m", models.dense(), models.ROWS, fault=FROM_5_TO_9)
    configure(NARROW)
    run = run_inline("-rx", "--junitxml=junit.xml")
    assert run.code == 0 and "XFAIL trtcheck::test_accuracy[m-p0] - bug 7" in run.text
    assert run.outcomes()["accuracy[m-p0]"] == "known" and "known failure: bug 7" in run.text
    for name in ("report/report.html", "report/summary.md", "report/report.json", "junit.xml"):
        assert "bug 7" in (tmp_path / name).read_text()
    (accuracy,) = (result for result in run.report.results if result.check == "accuracy")
    assert accuracy.counts["ok"] > 10 and accuracy.counts["known"] >= 5 and accuracy.coverage.detects == {"y": 0.05}


@pytest.mark.parametrize(
    ("other", "headline", "shape"),
    [
        ("if len(x) == 12: y *= 1.03", "'y' is wrong", "[12,8]"),
        ("if len(x) == 7: z *= 1.03", "'z' is wrong", "[7,8]"),
        ("if len(x) == 7: y *= 1.3", "'y' is wrong", "[7,8]"),
        ("if len(x) == 7: y[0, 0] = np.nan", "'y' has NaN", "[7,8]"),
        ("if len(x) == 7: unwritten['y'] = y > 0", "never written", "[7,8]"),
    ],
)
def test_any_other_failure_is_red_and_is_not_shrunk_into_the_known_one(plan, configure, check, other, headline, shape):
    plan("m", TWO, models.ROWS, fault=FROM_5_TO_9 + other)
    configure(NARROW)
    result = check("accuracy")
    assert result.outcome == "failed" and headline in result.headline and shape in result.message


@pytest.mark.parametrize(
    ("line", "outcome"),
    [
        ("gpu = '*H100*'", "failed"),
        ("gpu = 'Double*'", "known"),
        ("tensorrt = '<10.14'", "failed"),
        ("tensorrt = '>=10.14,<11'", "known"),
        ("profile = 1", "failed"),
        ("values = 'extreme'", "failed"),
        ("kind = 'nan'", "failed"),
    ],
)
def test_each_key_narrows_it(plan, configure, check, line, outcome):
    plan("m", models.dense(), models.ROWS, fault=FROM_5_TO_9)
    configure(ENTRY + line)
    assert check("accuracy").outcome == outcome


@pytest.mark.parametrize("name", ["sequence", "batch", "golden"])
def test_another_checks_entry_does_not_cover_accuracy(plan, configure, check, name):
    plan("m", models.dense(), models.ROWS, fault=FROM_5_TO_9)
    configure(ENTRY.replace("accuracy", name))
    assert check("accuracy").outcome == "failed"


@pytest.mark.parametrize("name", models.EXPERIMENT_FAULTS)
def test_a_fault_that_only_an_experiment_shows_needs_its_own_entry(plan, configure, check, name):
    plan("m", models.dense(), models.ROWS, fault=models.EXPERIMENT_FAULTS[name])
    configure(ENTRY)
    assert check(name).outcome == "failed"
    configure(ENTRY.replace("accuracy", name))
    assert check(name).outcome == "known"


def test_a_failure_with_no_calls_can_be_known_and_an_unchecked_engine_cannot(plan, configure, check):
    plan("m", models.dense(), models.ROWS, reference=models.doubler())
    configure(ENTRY.replace("accuracy", "signature"))
    assert check("signature").outcome == "known"
    plan("m", make_model("(float[n,8] x) => (float[n,8] y) { y = Sub(x, x) }"), models.ROWS)
    configure(ENTRY)
    assert check("accuracy").is_unchecked


def test_the_search_goes_on_past_a_known_crash(plan, configure, check):
    plan("m", models.dense(), models.ROWS, fault="if len(x) == 16: __import__('os').abort()\nif len(x) == 6: y *= 2")
    configure(ENTRY + "kind = 'crash'")
    result = check("accuracy")
    assert "[6,8]" in result.message and result.known == ["bug 7"]


@pytest.mark.parametrize(
    ("where", "sizes"),
    [
        ("x.shape[0] == 3 or x.shape[1] == 9", [{"n": (3, 3)}, {"s": (9, 9)}]),
        ("x.shape[1] in (4, 30)", [{"s": (4, 4)}, {"s": (30, 30)}]),
        ("x.shape[1] % 8 == 0", [{"s": (size, size)} for size in range(8, 41, 8)]),
        ("x.size > 100", [{"n": (3, 8), "s": (13, 40)}]),
    ],
)
def test_right_sizes_between_a_few_wrong_ones_stay_out(failing, cli, engines, where, sizes):
    model = make_model("(float[n,s] x) => (float[n,s] y) { y = Cos(x) }")
    bundle = failing(
        fault=f"if {where}: y *= 1.03", model=model, profile={"x": models.bounds([1, 1], [4, 16], [8, 40])}
    )
    assert cli("accept", bundle, "--reason", "bug 7").code == 0
    assert sorted((entry.sizes for entry in entries(engines)), key=str) == sorted(sizes, key=str)


def test_a_second_fault_gets_an_entry_of_its_own(plan, failing, cli, configure, engines):
    configure(NARROW)
    bundle = failing(fault=FROM_5_TO_9 + "if len(x) == 12: y *= 1.06")
    assert cli("accept", bundle, "--reason", "bug 8").code == 0
    assert "already" in cli("accept", bundle, "--reason", "bug 8").text
    assert [entry.sizes for entry in entries(engines)] == [{"n": (5, 9)}, {"n": (12, 12)}]


def test_an_entry_for_the_golden_hides_no_refusal_to_record(plan, configure, check):
    plan("m", models.dense(), models.ROWS, fault=FROM_5_TO_9)
    configure(ENTRY.replace("accuracy", "golden"))
    assert check("golden", update_golden=True).headline.startswith("not recorded")


def test_an_entry_that_no_longer_shows(plan, configure, run_inline):
    plan("m", models.dense(), models.ROWS, models.MORE_ROWS, fault="if len(x) > 40: y *= 1.03")
    configure(ENTRY + ENTRY.replace("bug 7", "bug 8") + "sizes = { n = [2, 3] }")
    run = run_inline("-k", "accuracy")
    assert run.code == 0 and "'bug 8' no longer shows" in run.text and "'bug 7' no longer" not in run.text
    (message,) = run_inline("-k", "accuracy", "--trt-strict").failures().values()
    assert "'bug 8' no longer shows" in message
    configure(ENTRY + ENTRY + "sizes = { n = [2, 3] }\nintermittent = true")
    assert run_inline("-k", "accuracy", "--trt-strict").code == 0


def test_a_search_that_is_cut_short_does_not_call_an_entry_fixed(plan, configure, check):
    plan("m", models.dense(), models.ROWS, fault=FROM_5_TO_9)
    configure(NARROW)
    result = check("accuracy", deadline=1.0, strict=True)
    assert result.outcome == "passed" and "the time budget is spent" in result.not_checked[0]


def test_the_other_cases_are_recorded_and_diff_tells_of_the_fix(plan, configure, run_inline, cli, tmp_path):
    plan("m", models.dense(), models.ROWS, fault=FROM_5_TO_9)
    configure(NARROW)
    recording = run_inline("--trt-update-golden", "--trt-report=before")
    assert recording.code == 0 and run_inline("-k", "golden").outcomes()["golden[m-p0]"] == "known"
    plan("m", models.dense(), models.ROWS)
    for strict in ([], ["--trt-strict", "-k", "not timing"]):
        assert run_inline(*strict).outcomes()["golden[m-p0]"] == "passed"
        diff = cli("diff", "before", "report")
        assert diff.code == 0 and "accuracy: the known failure 'bug 7' no longer shows" in diff.text


@pytest.mark.parametrize("output", ["y", "z"])
def test_a_golden_holds_the_references_values_for_a_known_failure(plan, configure, check, engines, output):
    plan("m", TWO, models.ROWS, fault="y *= 1.03")
    configure(ENTRY + "output = 'y'\nerror = 0.05")
    assert check("golden", update_golden=True).outcome == "passed"
    assert check("golden", strict=True).outcome == "known"
    plan("m", TWO, models.ROWS, fault=f"y *= 1.03\n{output} *= 1.1")
    assert check("golden").headline == f"'{output}' is wrong against its golden"
    plan("m", TWO, models.ROWS, reference=None)
    (engines / "m.onnx").unlink(missing_ok=True)
    assert check("golden").outcome == "passed"
    assert "only a reference tells" in check("golden", update_golden=True).headline


def test_an_output_that_is_always_nan_can_be_known(plan, configure, run_inline):
    plan("m", TWO, models.ROWS, fault="y[:] = np.nan")
    configure(ENTRY + "output = 'y'\nkind = 'nan'")
    run = run_inline()
    assert run.code == 0 and run.outcomes()["concurrency[m-p0]"] == "passed", run.text


def test_a_known_failure_of_the_median_shows_in_each_run(plan, configure, check, cli, engines, tmp_path):
    plan("m", models.dense(), models.ROWS, fault="y *= 1.2")
    configure("precision = 'int8'")
    result = check("accuracy")
    assert "This is the median" in result.message
    assert cli("accept", tmp_path / result.bundle, "--reason", "scale").code == 0
    assert not entries(engines)[0].intermittent and check("accuracy", seed=1).outcome == "known"


def test_accept_says_so_if_it_covers_right_sizes(failing, cli, engines):
    wide = {"x": models.bounds([1, 8], [4, 8], [40, 8])}
    done = cli("accept", failing(fault="if len(x) % 2: y *= 1.03", profile=wide), "--reason", "odd")
    assert "covers right sizes" in done.text and [entry.sizes for entry in entries(engines)] == [{"n": (1, 39)}]


def test_no_entry_hides_a_golden_that_checks_nothing(plan, configure, check, engines):
    plan("m", TWO, models.ROWS)
    np.save(engines / "a.npy", np.ones((2, 8), np.float32))
    configure("samples = '*.npy'")
    assert check("golden", update_golden=True).outcome == "passed"
    configure(ENTRY.replace("accuracy", "golden"))
    plan("m", make_model("(float[n,8] x) => (float[n,8] y, float[n,8] z) { y = Cos(x)  z = Sin(x) }"), models.ROWS)
    assert "the golden is stale" in check("golden").headline
    (engines / "a.npy").unlink()
    assert check("golden").is_unchecked


@pytest.mark.parametrize("sizes", [(1, 16), (2, 4), (2, 7), (1, 3, 5, 7, 9, 11, 13, 15)])
def test_accept_leaves_out_the_right_sizes_between_wrong_ones(failing, cli, engines, sizes):
    assert cli("accept", failing(fault=f"if len(x) in {sizes}: y *= 1.03"), "--reason", "ends").code == 0
    assert sorted(entry.sizes["n"] for entry in entries(engines)) == [(size, size) for size in sizes]


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (ENTRY.replace("accuracy", "acuracy"), "Did you mean 'accuracy'?"),
        (ENTRY + "output = 'yy'", "Did you mean 'y'?"),
        (ENTRY + "sizes = { m = [1, 2] }", "there is no dimension 'm'"),
        (ENTRY + "sizes = { n = [3, 2] }", "[from, to]"),
        (ENTRY + "tensorrt = '10.14'", '"<10.14"'),
        (ENTRY.replace("bug 7", " "), "Say why"),
    ],
)
def test_a_wrong_entry_is_named(plan, configure, run_inline, lines, words):
    plan("m", models.dense(), models.ROWS, fault=FROM_5_TO_9)
    configure(lines)
    run = run_inline("-k", "accuracy")
    assert run.code == 4 and "trtcheck.toml" in run.text and words in run.text


def test_accept_measures_the_reach_and_leaves_a_larger_fault_out(plan, failing, cli, check, engines):
    wide = {"x": models.bounds([1, 8], [4, 8], [5000, 8])}
    fault = "if 700 <= len(x) <= 3210: y *= 1.03\n"
    bundle = failing(fault=fault, profile=wide)
    plan("m", models.dense(), wide, fault=fault + "if len(x) == 5000: y *= 2")
    done = cli("accept", bundle, "--reason", 'bug "7"')
    assert done.code == 0 and "n = [700, 3210]" in done.text
    (entry,) = entries(engines)
    assert 0.03 < entry.error < 0.06
    assert entry == Known(
        "accuracy", 'bug "7"', "y", sizes={"n": (700, 3210)}, error=entry.error, tensorrt="==10.16.0", gpu="Double GPU"
    )
    assert "[5000,8]" in check("accuracy").message


@pytest.mark.parametrize(
    ("name", "fault", "wanted"),
    [
        ("accuracy", FROM_5_TO_9, {"sizes": {"n": (5, 9)}, "intermittent": False}),
        ("accuracy", "if len(x) < 16: y[-1] = np.nan", {"kind": "nan", "sizes": {"n": (1, 15)}}),
        ("accuracy", "if abs(x).max() > 20: y *= 1.2", {"values": "extreme", "error": None}),
        ("accuracy", models.HISTORY, {"sizes": {}, "intermittent": True}),
        ("accuracy", "if len(x) > 1: y[0] += 0.02 * y[1]", {"sizes": {"n": (2, 16)}}),
        ("cuda_graph", models.EXPERIMENT_FAULTS["cuda_graph"], {"check": "cuda_graph", "sizes": {}}),
    ],
)
def test_one_command_makes_every_seed_green(failing, cli, run_inline, engines, name, fault, wanted):
    done = cli("accept", failing(name, fault), "--reason", "bug 7")
    assert done.code == 0, done.text
    (entry,) = entries(engines)
    assert {key: getattr(entry, key) for key in wanted} == wanted
    for seed in range(2, 5):
        run = run_inline(f"--trt-seed={seed}")
        assert run.code == 0 and "no longer shows" not in run.text, run.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "# ours\r\n[engines.m]  # the model\r\nexamples = 7\r\n\r\n# last\r\n[defaults]\r\nexamples = 5",
        "[engines]\nm.examples = 7  # few\n",
        "[engines]\nm = { examples = 7 }  # few\n",
        "[engines.m]\nexamples = 7  # few\nknown = [{ check = 'batch', reason = 'old' }]\n",
    ],
)
def test_accept_keeps_the_file(tmp_path, text, encoding):
    from trtcheck.config.emit import with_known

    (path := tmp_path / "trtcheck.toml").write_bytes(text.encode(encoding))
    entry = Known("accuracy", "a\nb", sizes={"a b": (1, 2)})
    path.write_bytes(with_known(path, "m", [entry]))
    settings, now = read_config(path).engines["m"], path.read_bytes().decode(encoding)
    assert settings.known[-1] == entry and settings.examples == 7
    assert now.startswith(text) or ("{" in text and "# few" in now)
    assert "\r" not in text or now.count("\n") == now.count("\r\n")


@pytest.mark.parametrize("line", ["examples = 7", "known = []"])
def test_a_file_whose_lines_end_in_carriage_returns_is_read_and_kept(tmp_path, line):
    from trtcheck.config.emit import with_known

    (path := tmp_path / "trtcheck.toml").write_bytes(f"[engines.m]\r{line}\r".encode())
    path.write_bytes(with_known(path, "m", [entry := Known("accuracy", "bug 7")]))
    assert read_config(path).engines["m"].known == (entry,) and b"\n" not in path.read_bytes()


def test_accept_refuses_what_it_cannot_measure_and_changes_nothing(plan, failing, cli, configure, engines):
    bundle = failing(fault=FROM_5_TO_9)
    (engines / "own.py").write_text("def adjust(inputs, rng): pass")
    configure("adjust = 'own.py:adjust'")
    before = (engines / "trtcheck.toml").read_text()
    untrusted = cli("accept", bundle, "--reason", "bug 7")
    assert untrusted.code == 4 and "--engine-dir" in untrusted.text
    plan("m", models.dense(), models.ROWS)
    fixed = cli("accept", bundle, "--reason", "bug 7", "--engine-dir", engines)
    assert fixed.code == 4 and "did not show" in fixed.text
    assert (engines / "trtcheck.toml").read_text() == before
