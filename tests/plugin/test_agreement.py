"""The report, the closing lines and the exit code say what pytest says, whatever ends a test."""

import onnx
import pytest

from tests import models

QUICK = ("-k", "signature or accuracy")


@pytest.fixture
def headline(tmp_path):
    return lambda: (tmp_path / "report/summary.md").read_text().splitlines()[0].removeprefix("## trtcheck: ")


@pytest.fixture
def hooks(tmp_path):
    return lambda text: (tmp_path / "conftest.py").write_text(f"import os, pytest\n{text}")


HOOKS = """
def pytest_runtest_setup(item):
    assert "[setup-" not in item.name, "no licence"

@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    yield
    assert "[call-" not in item.name, "too much memory"

@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    yield
    assert "[teardown-" not in item.name, "a leak"

def pytest_collection_modifyitems(items):
    for item in items:
        if "[skipped-" in item.name:
            item.add_marker(pytest.mark.skip(reason="not tonight"))
        if "[known-" in item.name or "[mended-" in item.name:
            item.add_marker(pytest.mark.xfail(reason="reported", strict=True))
"""


def test_hooks_and_marks_have_the_last_word(plan, run_inline, hooks, headline):
    for name in ("setup", "call", "teardown", "skipped", "mended", "plain"):
        plan(name, models.doubler(), models.ROWS)
    plan("known", models.dense(), models.ROWS, reference=models.doubler())
    hooks(HOOKS)
    done = run_inline("-k", "signature")
    failures = {name.removeprefix("signature"): text for name, text in done.failures().items()}
    causes = {"[setup-p0]": "no licence", "[call-p0]": "too much", "[teardown-p0]": "a leak", "[mended-p0]": "XPASS"}
    assert failures.keys() == causes.keys() and all(causes[name] in failures[name] for name in causes)
    assert (done.code, headline()) == (1, "4 failed, 1 passed, 2 skipped")
    assert "not tonight" in done.text and "expected to fail (reported): the engine and its ONNX disagree" in done.text


def test_a_check_that_pytest_timeout_ends_has_failed_and_the_next_one_runs(plan, run_pytest, hooks, headline):
    plan("a", models.dense(), models.ROWS, fault="time.sleep(1000)")
    plan("b", models.dense(), models.ROWS)
    # Only this test has a limit, so that it can be short although a busy machine slows the others.
    hooks("def pytest_itemcollected(item):\n    'accuracy[a' in item.name and item.add_marker(pytest.mark.timeout(2))")
    done = run_pytest(*QUICK, PYTEST_ADDOPTS="-p no:randomly")
    assert list(done.failures()) == ["accuracy[a-p0]"] and "Timeout" in done.failures()["accuracy[a-p0]"]
    assert (done.code, headline()) == (1, "1 failed, 3 passed")


@pytest.mark.parametrize(("restarts", "tally"), [(0, "1 failed, 1 passed"), (4, "1 failed, 3 passed")])
def test_a_check_whose_xdist_worker_dies_fails_once(plan, run_pytest, hooks, headline, restarts, tally):
    for name in "ab":
        plan(name, models.dense(), models.ROWS)
    hooks("def pytest_runtest_call(item):\n    'accuracy[a' in item.name and os._exit(3)")
    done = run_pytest(*QUICK, "-n", "1", f"--max-worker-restart={restarts}")
    assert "crashed" in done.failures()["accuracy[a-p0]"] and f"= {tally} in" in done.text
    assert (done.code, headline(), done.report.interrupted) == (1, tally, not restarts)


def test_the_last_tests_run_after_a_workers_death(plan, run_pytest, hooks):
    for name in "abc":
        plan(name, models.dense(), models.ROWS)
    hooks("def pytest_runtest_call(item):\n    '[a' in item.name and os._exit(3)")
    assert list(run_pytest("-k", "signature", "-n", "1").outcomes().values()) == ["failed", "passed", "passed"]


def test_what_pytest_has_failed_is_not_recorded(plan, run_inline, hooks, golden):
    for name in ("a", "b", "c"):
        plan(name, models.doubler(), models.ROWS)
    hooks(
        "@pytest.hookimpl(wrapper=True)\ndef pytest_runtest_call(item):\n    yield\n"
        "    assert item.name not in ('test_accuracy[a-p0]', 'test_golden[b-p0]')"
    )
    done = run_inline("-k", "accuracy or golden", "--trt-update-golden")
    assert "not recorded, since the engine fails test_accuracy[a-p0]" in done.failures()["golden[a-p0]"]
    assert [path.parent.name for path in golden.glob("*/manifest.json")] == ["c"]


def test_a_failure_that_a_hook_passes_says_so_and_a_golden_that_cannot_be_stored_fails(plan, run_inline, hooks, golden):
    plan("forgiven", models.dense(), models.ROWS, reference=models.doubler())
    plan("linked", models.doubler(), models.ROWS)
    golden.mkdir()
    (golden / "linked").symlink_to(golden.parent / "engines")
    hooks(
        "@pytest.hookimpl(wrapper=True)\ndef pytest_runtest_makereport(item):\n    report = yield\n"
        "    if 'forgiven' in item.name: report.outcome = 'passed'\n    return report"
    )
    done = run_inline("-k", "signature and forgiven or golden and linked", "--trt-update-golden")
    forgiven, linked = done.report.results
    assert forgiven.outcome == "passed" and "a hook passed it" in forgiven.notes[-1]
    assert (done.code, linked.headline) == (1, "not stored")


def test_engines_in_the_ini_file_leave_other_tests_alone_unless_the_run_is_strict(plan, run_inline, tmp_path):
    plan("m", models.dense(), models.ROWS)
    (tmp_path / "test_own.py").write_text("def test_own(): pass")
    (tmp_path / "pytest.ini").write_text("[pytest]\nengine_dir = engines")
    assert [run_inline("-k", "test_own", *words, folder=None).code for words in ([], ["--trt-strict"])] == [0, 1]


@pytest.mark.parametrize("words", [(), ("-n", "1")], ids=["serial", "xdist"])
def test_a_rerun_counts_once_and_a_late_pass_says_so(plan, run_pytest, run_inline, hooks, headline, words):
    plan("flaky", models.doubler(), models.ROWS)
    plan("wrong", models.dense(), models.ROWS, reference=models.doubler())
    hooks("def pytest_runtest_call(item):\n    assert 'flaky' not in item.name or item.execution_count > 1, 'a hiccup'")
    run = run_pytest if words else run_inline
    done = run("-k", "signature", "--reruns=2", *words, PYTEST_ADDOPTS="-p no:randomly")
    flaky, wrong = done.report.results
    assert (flaky.outcome, wrong.outcome, done.code, headline()) == ("passed", "failed", 1, "1 failed, 1 passed")
    assert "only when it was run again" in flaky.notes[-1] and "a hiccup" in flaky.notes[-1]


def test_a_random_order_changes_no_verdict_and_no_case(plan, run_pytest, run_inline):
    plan("good", models.dense(), models.ROWS, models.MORE_ROWS)
    plan("wrong", models.dense(), models.ROWS, fault="y *= 2")
    words = ("-k", "signature or accuracy or golden", "--trt-update-golden")
    shuffled = run_pytest(*words, "-p", "randomly", "-p", "no:cacheprovider", "--randomly-seed=3", PYTEST_ADDOPTS="")
    ordered = run_inline(*words)
    assert "--randomly-seed=3" in shuffled.text and list(shuffled.outcomes().items()) == list(
        ordered.outcomes().items()
    )
    trials = [[row.trials for row in run.report.results if row.engine == "good" and row.check == "accuracy"] for run in (shuffled, ordered)]  # fmt: skip
    assert trials[0] == trials[1] and all(trials[0])


OWN = """
def test_fine(trt_profile): pass
def test_broken(trt_profile): assert trt_profile.index == 0, "my own rule"
def test_unrelated(): assert 0
"""


def test_users_tests_are_in_the_report(plan, run_inline, tmp_path, headline):
    plan("m", models.dense(), models.ROWS, models.MORE_ROWS)
    (tmp_path / "test_own.py").write_text(OWN)
    (tmp_path / "test_typo.py").write_text("import nowhere_to_be_found")
    done = run_inline("-k", "test_own or signature", "--continue-on-collection-errors", "--tb=no")
    assert list(done.failures()) == ["test_own.py::test_broken[m-p1][m-p1]"] and headline() == "1 failed, 5 passed"
    assert done.report.problems == ["test_typo.py failed.", "test_own.py::test_unrelated failed."]
    for name in ("summary.md", "report.html"):
        page = (tmp_path / "report" / name).read_text()
        assert all(words in page for words in ("own tests", "my own rule", "test_unrelated failed"))


@pytest.mark.parametrize(
    "words",
    [["--engine-dir=gone"], ["--trt-examples=many"], ["--no-such-option"], ["test_gone.py"], ["--trt-config=no.toml"]],
    ids=lambda words: words[0],
)
def test_no_green_report_outlives_a_usage_error(plan, run_inline, tmp_path, words):
    plan("m", models.dense(), models.ROWS)
    (report := tmp_path / "report").mkdir()
    (report / "summary.md").write_text("## trtcheck: 8 passed")
    (report / "report.html").write_text("<title>trtcheck: 8 passed</title>")
    (report / "report.json").write_text('{"format": "trtcheck-report"}')
    (report / "notes.txt").write_text("mine")
    assert run_inline(*words).code == 4 and (report / "notes.txt").exists()
    assert not any("8 passed" in path.read_text() for path in report.iterdir())


def test_listing_the_tests_keeps_the_report_and_another_programs_is_never_replaced(plan, run_inline, tmp_path):
    plan("m", models.dense(), models.ROWS)
    (tmp_path / "report").mkdir()
    (ours := tmp_path / "report/summary.md").write_text("## trtcheck: 8 passed")
    assert run_inline("--co").code == 0 and ours.exists()
    (theirs := tmp_path / "report/report.html").write_text("<title>Coverage</title>")
    done = run_inline()
    assert done.code == 4 and "not trtcheck's" in done.text and "Coverage" in theirs.read_text() and not ours.exists()


def test_a_printed_id_can_be_run(plan, run_pytest, run_inline):
    plan("my [odd]::name", models.dense(), models.ROWS, models.MORE_ROWS, reference=models.doubler())
    plan("other", models.dense(), models.ROWS)
    lines = run_inline("-k", "signature").text.splitlines()
    (printed,) = [line.removeprefix("FAILED ").partition("p1]")[0] + "p1]" for line in lines if line.startswith("FAILED") and "p1]" in line]  # fmt: skip
    for done in (run_inline(printed), run_pytest(printed, "-n", "1")):
        assert done.outcomes() == {"signature[my [odd]::name-p1]": "failed"}
    assert len(run_inline("trtcheck::test_signature").outcomes()) == 3
    done = run_inline("trtcheck::test_signature[othre-p0]")
    assert done.code == 4 and "Did you mean 'other'" in done.text
    assert "Add --engine-dir" in run_inline(printed, folder=None).text


def test_an_id_that_was_printed_in_a_subfolder_can_be_run_there(plan, run_inline, tmp_path):
    plan("m", models.dense(), models.ROWS, reference=models.doubler())
    (tmp_path / "pytest.ini").write_text("[pytest]\nengine_dir = engines")
    (below := tmp_path / "below").mkdir()

    def failed(*words):
        done = run_inline(*words, folder=None, cwd=below)
        return [line.split()[1] for line in done.text.splitlines() if line.startswith("FAILED")]

    printed = failed("-k", "signature")
    assert len(printed) == 1 and failed(*printed) == printed


SUBTESTS = """
import pytest

@pytest.fixture
def leaky():
    yield
    assert 0, "a leak"

def test_part_fails(trt_profile, subtests):
    with subtests.test(): assert 0, "one part"
def test_part_skips(trt_profile, subtests):
    with subtests.test(): pytest.skip("one part")
def test_skips_and_leaks(trt_profile, leaky): pytest.skip("not now")
"""


@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="pytest has subtests from version 9 on")
def test_a_failed_part_fails_a_test_and_a_skipped_part_does_not_skip_it(plan, run_inline, tmp_path):
    plan("m", models.dense(), models.ROWS)
    (tmp_path / "test_own.py").write_text(SUBTESTS)
    assert list(run_inline("-k", "test_own").outcomes().values()) == ["failed", "passed", "failed"]


def test_a_test_that_takes_no_engine_is_no_check(plan, run_inline, tmp_path, headline):
    plan("m", models.dense(), models.ROWS)
    (tmp_path / "test_own.py").write_text("def test_own(): pass")
    for selection in ("golden or test_own", "test_own"):
        done = run_inline("-k", selection)
        assert done.code == 1 and "nothing was checked" in done.text and headline().startswith("the run failed")


def test_a_candidates_timing_is_no_check(engines, configure, run_inline):
    onnx.save(models.dense(), engines / "m.onnx")
    configure("engine = 'm.onnx'")
    done = run_inline("-k", "timing")
    assert done.code == 1 and "nothing was checked" in done.text


def test_the_closing_lines_name_the_engines_that_were_compared_with_nothing(plan, run_inline, tmp_path):
    for name in ("bare", "recorded"):
        plan(name, models.dense(), models.ROWS, reference=None)
    plan("paired", models.dense(), models.ROWS)
    recording = run_inline("-k", "golden and recorded-p0", "--trt-update-golden")
    assert "No values were compared with a reference or a golden: recorded\n" in recording.text
    done = run_inline("-k", "golden or sequence or signature")
    line = "No values were compared with a reference or a golden: bare\n"
    assert done.code == 0 and line in done.text and line in (tmp_path / "report/summary.md").read_text()
