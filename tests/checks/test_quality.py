"""quality, its metrics, and `preprocess`."""

import json

import numpy as np
import pytest

from tests import models
from tests.plans import bounds
from trtcheck.checks.quality.metrics import TaskMetric, figure_of
from trtcheck.cli.demo.models import make_model
from trtcheck.config.settings import OutputRule
from trtcheck.core import ConfigError, Figure

LOGITS = np.float32([[3, 2, 1, 0], [0, 1, 2, 3]])
BOXES = np.float32([[[0, 0, 10, 10, 0.9, 1], [20, 20, 30, 30, 0.8, 2], [50, 50, 60, 60, 0.01, 2]]])
MASK = np.float32([[[1, 1], [1, -1]]])


def figures(name, actual, expected):
    actual, expected = (side if isinstance(side, dict) else {"y": side} for side in (actual, expected))
    batch = len(next(iter(expected.values())))
    return TaskMetric(name, expected).figures(actual, expected, dict.fromkeys(expected, OutputRule()), batch)


def apart(table, count):
    return {
        "count": np.int32([[count]]),
        "boxes": table[..., :4],
        "scores": table[..., 4],
        "classes": table[..., 5].astype("i4"),
    }


def queries(classes, gain=9):
    """As DETR gives them. The last class is the background."""
    boxes = np.float32([[[0.1 + 0.2 * place, 0.5, 0.05, 0.1] for place in range(5)]])
    return {"logits": gain * np.eye(6, dtype=np.float32)[None, classes], "pred_boxes": boxes}


@pytest.mark.parametrize(
    ("name", "actual", "expected", "wanted"),
    [
        ("top1", LOGITS[:, [1, 0, 2, 3]], LOGITS, [0, 1]),
        ("top2", LOGITS[:, [1, 0, 3, 2]], LOGITS, [1, 1]),
        ("top2", 0 * LOGITS, LOGITS, [1, 0]),
        ("top1", np.int64([1, 2]), np.int64([1, 3]), [1, 0]),
        ("top1", np.float32([[0.6], [0.4]]), np.float32([[0.9], [0.8]]), [1, 0]),
        ("top1", np.stack([LOGITS[::-1], LOGITS[[0, 0]]]), np.stack([LOGITS, LOGITS]), [0, 0.5]),
        ("top1(b)", {"a": LOGITS, "b": -LOGITS}, {"a": LOGITS, "b": LOGITS}, [0, 0]),
        ("cosine", np.float32([[1, 0], [0, 0], [0, 0]]), np.float32([[3, 4], [0, 0], [1, 1]]), [0.6, 1, 0]),
        ("cosine", {"a": LOGITS, "b": -LOGITS}, {"a": LOGITS, "b": LOGITS}, [-1, -1]),
        ("psnr", LOGITS + np.float32([[0.03], [0]]), LOGITS, [40, 100]),
        ("iou", MASK * np.float32([[[1, -1], [1, -1]]]), MASK, [0.5]),
        ("iou", -abs(MASK), -abs(MASK), []),
        ("iou", np.int64([[0, 1, 2, 2]]), np.int64([[0, 1, 1, 2]]), [2 / 3]),
        ("iou", np.stack([MASK, -MASK], 1), np.stack([-MASK, MASK], 1), [0]),
        ("boxes", BOXES[:, ::-1] + np.float32([1, 1, 1, 1, 0, 0]), BOXES, [1]),
        ("boxes", BOXES * np.float32([1, 1, 1, 1, 1, 0]) + np.float32([0, 0, 0, 0, 0, 1]), BOXES, [0.5]),
        ("boxes", apart(BOXES, 1), apart(BOXES, 2), [2 / 3]),
        ("boxes", queries([0, 1, 5, 5, 5]), queries([0, 2, 5, 5, 5]), [0.5]),
        ("boxes", queries([0, 1, 5, 5, 5], 0), queries([0, 1, 5, 5, 5]), [0.5]),
        ("top1", {"features": LOGITS, "logits": -LOGITS}, {"features": LOGITS, "logits": LOGITS}, [0, 0]),
        ("boxes", BOXES[0, :0], BOXES[0], [0]),
        ("boxes", 0 * BOXES, 0 * BOXES, []),
    ],
)
def test_a_metrics_figures(name, actual, expected, wanted):
    assert figures(name, actual, expected) == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("top4", "every class"),
        ("cosin", "Did you mean 'cosine'"),
        ("top1(Y)", "Did you mean 'y'"),
        ("boxes", "no output holds boxes"),
    ],
)
def test_a_metric_that_cannot_apply_says_so(name, message):
    values = LOGITS[:, :3]
    with pytest.raises(ConfigError, match=message):
        figures(name, values, values)


@pytest.mark.parametrize(
    ("values", "interval"),
    [([1] * 81 + [0] * 182, (0.2553, 0.3662)), ([1] * 20, (0.8389, 1)), ([2, 4, 4, 4, 5, 5, 7, 9], (3.5184, 6.4816))],
)
def test_confidence_intervals(values, interval):
    figure = figure_of("m", values, 0, [], may_be_a_share=True)
    assert (figure.low, figure.high) == pytest.approx(interval, abs=1e-4)


PREPARE = """
import numpy as np

def load(path):
    if path.suffix != ".md":
        return {"x": np.random.default_rng(int(path.read_text())).standard_normal(8), "number": int(path.stem)}

def score(outputs, expected, sample):
    assert sample.path.parent.name == "texts" and sample["x"].shape[1:] == (8,)
    return sample["number"] % 4 > 0
"""
SETTINGS = "samples = 'texts'\npreprocess = 'prep.py:load'\nprecision = 'int8'\nmetrics = {{ {} }}"


@pytest.fixture
def texts(engines, configure):
    (engines / "texts").mkdir()
    (engines / "prep.py").write_text(PREPARE)
    for name, number in [("README.md", 0), *((f"{number}.txt", number) for number in range(100))]:
        (engines / "texts" / name).write_text(str(number))
    return lambda metrics: configure(SETTINGS.format(metrics))


def test_an_error_that_tolerance_allows_fails_the_task(plan, check, configure, texts):
    texts("top1 = 0.95, cosine = 0.9")
    plan("m", models.dense(), models.ROWS)
    honest = check("quality")
    assert (
        honest.outcome == "passed"
        and honest.notes[0] == "top1 is 1 on 100 rows (95% interval 0.96301 to 1), and must be at least 0.95"
    )
    plan("m", models.dense(), models.ROWS, fault="y[:, 0] += 0.12 * np.abs(y).max()")
    result = check("quality")
    assert result.headline == "top1 is too low" and "texts/" in result.details[1] and len(result.quality[0].worst) == 5
    configure(SETTINGS.format("top1 = 0.95") + "\noutputs.y.atol = 2")
    assert "fails test_quality" in check("golden", update_golden=True).message


def test_a_users_metric_has_the_labels_and_needs_no_reference(plan, check, texts):
    plan("m", models.dense(), {"x": bounds([4, 8])}, reference=None)
    texts("'prep.py:score' = 0.7")
    result = check("quality")
    (figure,) = result.quality
    assert (result.outcome, figure.metric, figure.value, figure.count) == ("passed", "prep.py:score", 0.75, 100)
    assert "may be under 0.7 by chance" in "".join(result.notes)


def test_an_image_that_is_repeated_to_fill_the_batch_counts_once(plan, check, texts):
    plan("m", models.dense(), {"x": bounds([4, 8])})
    texts("top1 = 0.9")
    assert check("quality").quality[0].count == 100


def test_labels_may_lie_beside_the_inputs_in_an_archive(plan, check, configure, engines):
    plan("m", models.doubler(), models.ROWS)
    np.savez(engines / "s.npz", x=np.eye(8), label=[0, 1, 2, 3, 4, 5, 0, 0])
    (engines / "mine.py").write_text(
        "def hits(outputs, expected, sample): return outputs['y'].argmax(1) == sample['label']"
    )
    configure("samples = 's.npz'\nmetrics = { 'mine.py:hits' = 0.8 }")
    assert "mine.py:hits is 0.75 on 8 rows (" in check("quality").message and check("accuracy").outcome == "passed"


@pytest.mark.parametrize(
    ("fault", "message"), [("y[0, 0] = np.nan", "'y' has NaN"), ("os.abort()", "the engine crashed")]
)
def test_a_sample_that_breaks_the_engine_fails_by_name(plan, check, texts, fault, message):
    plan("m", models.dense(), models.ROWS, fault=f"if len(history) == 3: {fault}")
    texts("top1 = 0")
    result = check("quality")
    assert result.headline == message and "texts/11.txt" in result.message


@pytest.mark.parametrize(
    ("broken", "message"),
    [("1.txt", "1.txt: preprocess raised ValueError"), ("name.txt", "name.txt: preprocess raised")],
)
def test_a_file_that_preprocess_cannot_read_is_named(plan, check, texts, engines, broken, message):
    plan("m", models.dense(), models.ROWS)
    texts("top1 = 0")
    (engines / "texts" / broken).write_text("?")
    assert message in (text := check("quality").message) and "prep.py:6" in text


def test_samples_are_streamed(plan, check, texts, engines):
    plan("m", make_model("(float[n,8] x) => (float[n,8] y) { y = Neg(x) }"), models.ROWS)
    texts("cosine = 0.9")
    watching = "import weakref\nalive = weakref.WeakSet()\nclass Mark: pass\ndef watched(path):\n    alive.add(mark := Mark())\n    assert len(alive) <= 2\n    return (given := load(path)) and {**given, 'mark': mark}"
    (engines / "prep.py").write_text(f"{PREPARE}\n{watching}")
    (config := engines / "trtcheck.toml").write_text(config.read_text().replace(":load", ":watched"))
    assert check("quality").counts == {"ok": 100} and check("accuracy", examples=0).counts["ok"] > 100


def test_figures_are_recorded_shown_and_compared(plan, texts, run_pytest, cli, golden, tmp_path):
    texts("top1 = 0.3")
    plan("m", models.dense(), models.ROWS)
    assert run_pytest("-k", "golden or quality", "--trt-update-golden", "--trt-examples=0").code == 0
    manifest = json.loads((golden / "m/manifest.json").read_text())
    assert manifest["profiles"][0]["quality"][0]["value"] == 1
    (tmp_path / "report").rename(tmp_path / "old")
    plan("m", models.dense(), models.ROWS, fault="y[:, 0] += 1")
    done = run_pytest("-k", "quality")
    assert (
        done.code == 0
        and "the golden has 1" in done.text
        and "worst samples" in (tmp_path / "report/report.html").read_text()
    )
    assert cli("diff", "old", "old").code == 0
    assert (changed := cli("diff", "old", "report")).code == 1 and "top1 fell from 1 to" in changed.text


def test_a_sure_but_tiny_change_is_no_fall():
    old = Figure("cosine", 0.99990, 0.999899, 0.999901, 0.99, 1000)
    assert not Figure("cosine", 0.99989, 0.999889, 0.999891, 0.99, 1000).has_fallen_from(old)


def test_pooled_cosine_goes_by_the_mean_of_the_kept_tokens():
    expected = {"y": np.float32([[[1, 0], [1, 2], [9, 9]], [[1, 0], [1, 0], [1, 0]]])}
    actual = {"y": np.float32([[[2, 1], [0, 1], [-9, 0]], [[1, 0], [1, 0], [1, 4]]])}
    kept = np.array([[True, True, False], [True, True, True]])
    found = TaskMetric("pooled_cosine", ["y"]).figures(actual, expected, {"y": OutputRule()}, 2, kept)
    assert found == pytest.approx([1, 0.6])


@pytest.mark.parametrize(
    ("fault", "tau"), [("y = 3 * y + 1", 1), ("y = np.where(abs(y - 2.5) < 1, 5 - y, y)", 0.8), ("y *= 0", 0)]
)
def test_rank_is_kendalls_tau_over_all_samples(plan, configure, check, engines, fault, tau):
    scorer = make_model("(float[n,8] x) => (float[n,1] y) { y = ReduceMean <axes = [1]> (x) }")
    plan("m", scorer, models.ROWS, fault=fault)
    for name, scores in {"a": [0, 2], "b": [3], "c": [4, 1]}.items():
        np.save(engines / f"{name}.npy", np.float32(scores)[:, None].repeat(8, 1))
    configure("samples = '*.npy'\nmetrics = { rank = 0.9 }")
    result = check("quality")
    assert (result.quality[0].value, result.quality[0].count) == (pytest.approx(tau), 5)
    assert result.outcome == ("passed" if tau == 1 else "failed")
