"""The views of a run, and the difference between two."""

import copy
import dataclasses
import json
import os
import re
import shutil
import subprocess
from html import escape, unescape

import pytest
from markdown_it import MarkdownIt

from trtcheck.checks import registry
from trtcheck.core import Drift, Figure, LayerComparison, LayerError, Report, Result, Score, Timing, text
from trtcheck.core.results import ErrorMap, SizesTried, Trial
from trtcheck.plugin.reporter import write_report
from trtcheck.report import changes, html, markdown, terminal
from trtcheck.report.overview import Overview
from trtcheck.store.reports import read_report

CHECKS = registry()
HOSTILE = "<img src=x onerror=alert(1)>[red]|`@all`\x1b[2J\n# $(rm x)'\\|"

INPUTS = [f"past_key_values_{number}_decoder_self_attention_key" for number in range(60)]


def timing(median, method="queued", **changes):
    figures = (median, median, median, median, 0.01, (median,) * 100, True, 2000, 700)
    return dataclasses.replace(Timing("opt", "x float32[4,8]", "x [4,8]", method, *figures), **changes)


def results(name, failed=False):
    common = {"runtime": "TensorRT 10", "environment": {"gpu": "A", "tensorrt": "10"}, "bounds": "x [4,8]"}
    found = {check: Result(name, 0, check, **copy.deepcopy(common)) for check in CHECKS}
    accuracy = found["accuracy"]
    accuracy.counts, accuracy.worst, accuracy.coverage.typical_error = (
        {"ok": 90},
        {name: Score(1e-4, 1e-3, 0.1)},
        {"y": 1e-4},
    )
    accuracy.dims, accuracy.inferred, accuracy.not_checked = {"n": (1, 99), name: (1, 50)}, [name], [name]
    accuracy.trials = [Trial({"n": 1 + size, name: 1 + size * 7 % 50}, "ok") for size in range(90)]
    found["timing"].speed.timings, found["timing"].speed.baselines = [timing(1.0)], [timing(0.98)]
    found["timing"].speed.device_memory_bytes, found["timing"].speed.engine_bytes = 50 << 20, 1 << 20
    if failed:
        accuracy.fail("'y' is wrong", f"\n```\n{name}")
        accuracy.trials.append(Trial({"n": 9, name: 9}, "failed"))
        accuracy.error_map = ErrorMap(name, (2, 2), ((0.0, 1.0), (0.5, 0.0)))
    return list(found.values())


def report(*groups):
    every = [result for group in groups for result in group]
    return Overview(Report("0", "2026-01-01T00:00:00+00:00", 7, False, every), CHECKS)


def rendered(page, tmp_path, fragment=""):
    """The document after Chromium has run it."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert browser, "These tests need Chromium on the PATH."
    (path := tmp_path / "page.html").write_bytes(page)
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        "--disable-component-update",
        "--no-first-run",
    ]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    return subprocess.run(
        [browser, *flags, "--dump-dom", path.as_uri() + fragment], capture_output=True, text=True, timeout=120
    ).stdout


def measured(page, tmp_path, width, script):
    """What a script returns from the page. It is in a frame, since Chromium makes no window under 500 pixels wide."""
    outer = f"""<meta charset="utf-8"><body><iframe width="{width}" height="900" srcdoc="{escape(page.decode())}"></iframe>
    <script>onload = () => {{
        const all = selector => [...frames[0].document.querySelectorAll(selector)];
        const box = element => element.getBoundingClientRect();
        document.body.textContent = JSON.stringify((() => {{ {script} }})());
    }}</script>"""
    return json.loads(unescape(re.search("(?s)<body>(.*)</body>", rendered(outer.encode(), tmp_path))[1]))


def test_the_report_folder_reads_back_whole(tmp_path):
    original = report(results("a"), results(HOSTILE, failed=True))
    write_report(original, tmp_path)
    assert read_report(tmp_path) == original.report
    assert {path.name for path in tmp_path.iterdir()} == {"report.json", "report.html", "summary.md"}


@pytest.mark.browser
def test_the_page_opens_on_failures_stays_small_and_needs_no_network(tmp_path):
    page = html.report_page(report(*(results(f"engine{n:03}", failed=n == 321) for n in range(500))))
    assert len(page) < 5 << 20 and not re.search(rb"https?:|src=|<link", page)
    document = rendered(page, tmp_path, "#e400")
    assert re.findall(r'<tr data-name="(.*?)"', document)[:2] == ["engine321-p0", "engine000-p0"]
    assert re.findall(r'<details id="(\w+)"[^>]* open', document) == [
        "e1",
        "e400",
    ]  # The second is the script's doing.
    for title in (
        "Shapes tried",
        "Where the error lies",
        "against tolerance",
        "Latency",
        "Inferred inputs",
        "Not checked",
    ):
        assert title in document


@pytest.mark.browser
def test_names_stay_text_on_the_pages(tmp_path):
    hostile = report(results(HOSTILE, failed=True))
    for page in (
        html.report_page(hostile),
        html.diff_page(changes.changes(report(results("a")).report, hostile.report, 0.05, CHECKS), [HOSTILE], HOSTILE),
    ):
        document = re.sub(r'="[^"]*"', "", rendered(page, tmp_path))
        assert "&lt;img src=x" in document and "<img" not in document and "\x1b" not in document


def test_names_stay_text_in_markdown():
    page = (
        MarkdownIt("commonmark")
        .enable("table")
        .render(markdown.summary(report(results(HOSTILE, failed=True))).decode())
    )
    assert "<img" not in page and "<h1>" not in page
    assert page.count("<td>") == page.count("<th>") and "@all" not in re.sub(r"(?s)<code.*?</code>", "", page)


def test_the_summary_fits_a_pull_request_comment():
    many = report(*(results(f"engine{n}", failed=True) for n in range(500)))
    assert len(markdown.summary(many)) < 65_536


def test_names_stay_text_in_the_terminal_and_in_commands():
    shown = terminal.summary(report(results(HOSTILE)), colour=False)
    assert "[red]" in shown and "\\x1b[2J\\n" in shown and "\x1b" not in shown
    assert subprocess.check_output(text.command("printf", "%s", HOSTILE), shell=True).decode() == HOSTILE


def with_sixty_inputs():
    call = ", ".join(f"{name} float32[1,7,4] normal" for name in INPUTS)
    result = Result("whisper_large_v3_decoder_with_past_" * 3, 0, "accuracy")
    result.bounds = "; ".join(f"{name} [1,1,4] / [2,4,4] / [4,12,4]" for name in INPUTS)
    result.inferred = [f"{name}: any values" for name in INPUTS]
    result.worst = dict.fromkeys(INPUTS, Score(0, 1e-3, 0.1)) | {"logits_" * 12: Score(3e-2, 1e-3, 0.1)}
    result.dims = {"past_decoder_sequence_length_plus_one_for_the_new_token": (1, 10**8), INPUTS[0]: (1, 2**24)}
    result.fail("'logits' is wrong", f"call 1   {call}   relative error 3.2e-02", "replay:  trtcheck replay there")
    return [result]


def test_the_summary_keeps_the_error_and_the_command_of_a_call_with_sixty_inputs():
    shown = markdown.summary(report(with_sixty_inputs())).decode()
    assert "relative error 3.2e-02\n  replay:  trtcheck replay there\n" in shown


@pytest.mark.parametrize(("tried", "shown"), [(0, "0%"), (49, "<1%"), (199_999, "99%"), (200_000, "all")])
def test_the_share_of_sizes_is_never_rounded_to_none_or_all(tried, shown):
    overview = report(changed("accuracy", sizes={"n": SizesTried(200_000, tried, tried)}))
    assert overview.row(overview.subjects[0])[overview.head.index("sizes")] == shown


def page_of(check, **fields):
    return html.report_page(report(changed(check, **fields))).decode()


@pytest.mark.browser
@pytest.mark.parametrize("width", [400, 1280])
def test_long_names_and_sixty_inputs_neither_bury_a_failure_nor_are_clipped(tmp_path, width):
    (result,) = with_sixty_inputs()
    result.quality = [Figure("top1", 0.81875, 0.75182, 0.87074, 0.99, 160, (("images/" * 20, 0.25),))]
    script = """
        const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
        const labels = all("svg text"), outside = (a, b) => a.left < b.left - 1 || a.right > b.right + 1;
        return {
            height: box(all(".panels")[0]).top - box(all("#e1")[0]).top,
            text: all("#e1")[0].innerText,
            tallest: Math.max(...all(".panels > div").map(panel => box(panel).height)),
            clipped: all("html, .panels > div, .long").filter(e => e.scrollWidth > e.clientWidth).map(e => e.innerText),
            labels: labels.filter(a => outside(box(a), box(a.ownerSVGElement))
                || labels.some(b => a != b && overlap(box(a), box(b)))).map(a => a.textContent),
        }"""
    page = html.report_page(report([result]))
    found = measured(page, tmp_path, width, script)
    assert found["height"] < 450 and found["tallest"] < 450 and "relative error 3.2e-02" in found["text"]
    assert (found["clipped"], found["labels"]) == ([], [])
    assert all(f"{name} float32" in page.decode() and f"{name} [1,1,4]" in page.decode() for name in INPUTS)


def test_the_worst_output_comes_first_and_any_error_is_red_where_none_is_allowed():
    worst = {"near": Score(9e-4, 1e-3, 0.1), "exact": Score(1e-6, 0, 0), "out": Score(2e-3, 1e-3, 0.1)}
    rows = re.findall(r'(?s)<td class="name">(\w+)<.*?class="gauge (\w+)', page_of("accuracy", worst=worst))
    assert rows == [("exact", "failed"), ("out", "failed"), ("near", "ok")]


def test_a_failed_rollout_has_no_green_bar_and_shows_its_steps():
    drift = [Drift("y", step, step * 1e-4, 1.05e-3) for step in range(1, 21)]
    worst = {"y": Score(5e-4, 1e-3, 0.1)}
    page = page_of("rollout", outcome="failed", drift=drift, worst=worst, inferred=["20 steps, on profile 0"])
    assert re.search(r'(?s)<td>rollout</td>.*?class="gauge (\w+)', page)[1] == "dim"
    assert "first out at step 11" in page and "20 steps, on profile 0" in page


@pytest.mark.parametrize(("low", "count", "mark"), [(0.995, 900, "ok"), (0.8, 16, "other"), (1, 1, "other")])
def test_a_metric_that_may_pass_by_chance_is_not_green(low, count, mark):
    assert f'<td class="{mark}">1</td>' in page_of("quality", quality=[Figure("top1", 1, low, 1, 0.99, count)])


def test_the_error_map_names_the_axis_that_it_draws():
    page = page_of("accuracy", outcome="failed", error_map=ErrorMap("y", (1, 2, 1, 1), ((0.0, 1.0),)))
    assert "last axis longer than 1 across" in page


def test_a_line_that_names_500_engines_is_folded():
    page = html.report_page(report(*([Result(f"engine{n}", 0, "sequence")] for n in range(500)))).decode()
    assert len(re.search("<summary>(No values were compared.*?)</summary>", page)[1]) <= 200


@pytest.mark.browser
@pytest.mark.parametrize(("width", "fits"), [(400, False), (1280, True)])
def test_the_grid_fits_a_laptop_and_keeps_its_names_in_sight_on_a_phone(tmp_path, width, fits):
    script = """
        const [grid] = all(".grid"), [name] = all(".grid a");
        grid.scrollLeft = 1000;
        return [grid.scrollLeft == 0, box(name).left >= box(grid).left, name.className, box(all(".narrow")[0]).height > 0]"""
    page = html.report_page(report(results("m", failed=True), [Result("m", 0, "test_own.py::test_it")]))
    assert measured(page, tmp_path, width, script) == [fits, True, "failed", not fits]


@pytest.mark.browser
def test_the_filter_takes_names_and_marks_and_a_link_opens_its_section_again(tmp_path):
    script = """
        const [filter] = all("#filter"), [link] = all(".grid a"), [section] = all("#e1");
        const shown = ["FAIL", "unchecked", "Enc fail ", "nowhere", ""].map(words => {
            filter.value = words;
            filter.dispatchEvent(new Event("input"));
            return [all("[data-name]:not([hidden])").map(e => e.dataset.name).join(" "), all("output")[0].value];
        });
        section.open = false;
        link.onclick = event => event.preventDefault();
        link.click();
        return [shown, section.open]"""
    overview = report(
        results("enc", failed=True),
        results("dec", failed=True),
        changed("accuracy", outcome="failed", is_unchecked=True),
    )
    shown, is_open = measured(html.report_page(overview), tmp_path, 1280, script)
    assert is_open and shown == [
        ["dec-p0 enc-p0 dec-p0 enc-p0", "2 of 3"],
        ["m-p0 m-p0", "1 of 3"],
        ["enc-p0 enc-p0", "1 of 3"],
        ["", "0 of 3"],
        ["dec-p0 enc-p0 m-p0 dec-p0 enc-p0 m-p0", ""],
    ]


def test_what_is_unchecked_is_in_the_heading_and_its_reason_comes_before_the_charts():
    page = page_of("accuracy", outcome="failed", is_unchecked=True, message="it is blind", unexercised=["a branch"])
    assert "1 unchecked" in re.search("<h1>.*</h1>", page)[0]
    assert "never exercised" in re.search('(?s)<details id="e1".*?</summary>', page)[0]
    assert page.index("it is blind") < page.index("never exercised: a branch") < page.index("Shapes tried")


def test_the_page_explains_each_figure_of_the_grid_and_names_own_tests_that_pass():
    overview = report(results("m"), [Result("m", 0, "test_own.py::test_it")])
    page = html.report_page(overview).decode()
    explained = re.findall("<dt.*?>(.*?)</dt>", page)
    assert set(overview.head) - set(explained) == {"engine", "precision", *overview.checks}
    assert "ok</span> test_own.py::test_it" in page


def changed(check, **fields):
    """The results, with other values for some fields of one check's result, or of its own figures."""
    found = results("m")
    for result in found:
        for name, value in fields.items() if result.check == check else ():
            setattr(next(part for part in (result, result.coverage, result.speed) if hasattr(part, name)), name, value)
    return found


@pytest.mark.parametrize(
    ("new", "code", "words"),
    [
        (results("m"), 0, "No regression"),
        (results("m", failed=True), 1, "accuracy fails: 'y' is wrong"),
        (changed("accuracy", typical_error={"y": 3e-4}), 0, "0.01% -> 0.03%"),
        (changed("accuracy", typical_error={"y": 5e-4}), 1, "the error of 'y' grew"),
        (changed("accuracy", outcome="skipped"), 1, "passed, and now is skipped"),
        (changed("timing", timings=[timing(1.04)]), 0, "1.000 -> 1.040 (+4.0%)"),
        (changed("timing", timings=[timing(0.0156)]), 0, "1.000 -> 0.0156"),
        (changed("timing", timings=[timing(1.1)]), 1, "slowed from 1.000 to 1.100 ms"),
        (changed("timing", timings=[timing(2)], environment={"gpu": "B"}), 0, "gpu: A -> A, B"),
        (
            changed("timing", timings=[timing(2)], environment={"gpu": "A", "disturbance": "it is hot"}),
            0,
            "ms, but it is hot",
        ),
        (changed("timing", timings=[timing(2)], outcome="inconclusive"), 0, "unsure"),
        (changed("timing", timings=[timing(2, clock_mhz=1000)]), 0, "but the GPU runs at 1000 MHz"),
        (changed("timing", timings=[timing(2, power_limit_w=300)]), 0, "but the GPU is limited to 300 W"),
        (changed("timing", timings=[timing(2, samples=(1,) * 50 + (3,) * 50)]), 0, "too noisy to tell"),
        (changed("timing", timings=[timing(2, profile="widened")]), 1, "slowed from 1.000 to 2.000 ms"),
        (changed("timing", timings=[timing(2, "blocking")]), 0, "latency was not compared"),
        (changed("timing", device_memory_bytes=90 << 20), 1, "50.0 MB -> 90.0 MB"),
        (results("other"), 1, "m-p0: it is not in the new run"),
        ([dataclasses.replace(result, profile=1) for result in results("m")], 0, "m-p1"),
    ],
)
def test_diff(cli, tmp_path, new, code, words):
    write_report(report(results("m")), tmp_path / "old")
    write_report(report(new), tmp_path / "new")
    done = cli("diff", "old", "new/report.json", "--html", "diff.html")
    assert (done.code, words in done.text) == (code, True), done.text
    assert ("REGRESSION<" in (tmp_path / "diff.html").read_text()) == bool(code)


def test_diff_never_calls_a_failing_engine_ok():
    failing = report(results("m", failed=True)).report
    (change,) = changes.changes(failing, failing, 0.05, CHECKS)
    assert (change.row[1], change.regressions) == ("FAIL", []) and "accuracy still fails" in change.remarks[0]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[]", "not a trtcheck report"),
        ("{", "is damaged"),
        ('{"format": "trtcheck-report", "version": 9}', "Install a newer trtcheck"),
    ],
)
def test_diff_names_a_bad_report(cli, tmp_path, content, words):
    (tmp_path / "r.json").write_text(content)
    done = cli("diff", "r.json", "r.json")
    assert done.code == 4 and "r.json" in done.text and words in done.text


@pytest.mark.parametrize("name", ["index.html", "m.engine", "M.PLAN", "m.onnx"])
def test_diff_says_what_to_pass_instead_of_a_page_or_an_engine(cli, tmp_path, name):
    (tmp_path / name).write_bytes(b"\xff<")
    done = cli("diff", name, name)
    assert done.code == 4 and f"{name} is no report.json. Pass the folder" in done.text


@pytest.mark.browser
@pytest.mark.parametrize("width", [400, 1280])
def test_the_chart_of_the_layers_marks_the_wrong_one_above_its_tolerance(tmp_path, width):
    layers = [
        LayerError(f"t{n}", f"Conv 'c{n}'", (f"c{n}",), 3e-4, 2e-3, 4e-4 if n < 200 else 0.04) for n in range(300)
    ]
    layers[200] = dataclasses.replace(layers[200], label=HOSTILE, nodes=(HOSTILE,), error=0.04, fault="4% off")
    result = Result("m", 0, "layers", inside=[LayerComparison("TensorRT", HOSTILE, "x [4,8]", tuple(layers), 360)])
    result.fail("a layer is wrong")
    script = """
        const [chart] = all(".depth svg"), [mark, ...others] = all(".depth path.failed"), dots = all(".depth circle");
        const [allowed, soFar] = all(".depth .allowed, .depth polyline").map(box), frame = box(all(".depth .frame")[0]);
        return {
            counts: [dots.length, others.length, all("img").length],
            along: (box(mark).left + box(mark).width / 2 - frame.left) / frame.width,
            order: box(mark).bottom < allowed.top && allowed.bottom < box(dots[0]).top && soFar.top < allowed.top,
            fits: box(chart).right <= innerWidth && dots.every(dot => box(dot).right <= frame.right + 1),
            tip: mark.textContent, text: all(".depth")[0].innerText,
        }"""
    found = measured(html.report_page(report([result])), tmp_path, width, script)
    assert found["counts"] == [299, 0, 0] and found["order"] and found["fits"]
    assert found["along"] == pytest.approx(2 / 3, abs=0.02) and found["tip"].startswith("201: <img src=x")
    assert "Tensors matched: 300 of 360" in found["text"] and "Out of tolerance: 1 layer" in found["text"]
