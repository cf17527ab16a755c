"""What got slower: times by layer, and two engines in turns. The double's clock is simulated."""

import contextlib
import json
import os
import random
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

from tests import models
from trtcheck.checks import registry
from trtcheck.cli.bench.pair import Ratio
from trtcheck.cli.demo import models as demo
from trtcheck.cli.demo.models import make_model
from trtcheck.core import ProfiledLayer, Report
from trtcheck.graph.blocks import Blocks
from trtcheck.plugin.reporter import write_report
from trtcheck.report.overview import Overview
from trtcheck.session.worker import Worker
from trtcheck.store.benches import PAIR_FORMAT

NODES = [f"/net/blocks/blocks.{block}/{node}" for block in range(4) for node in ("fc/MatMul", "act/Tanh")]
UNLIKE = {"detailed": False, "unlike": True}  # No kernel runs once in each block.


@pytest.fixture(autouse=True)
def no_wait_for_neighbours(monkeypatch):
    monkeypatch.setattr("trtcheck.checks.timing._QUIET_AFTER_REPEATS", (0, 0))


def blocks():
    body = "".join(f"m{n} = MatMul(h{n}, w)  h{n + 1} = Tanh(m{n})  " for n in range(4)).replace("h0", "x")
    model = make_model(f"(float[n,8] x) => (float[n,8] h4) {{ {body} }}", w=models.weights(0, 8, 8))
    for node, name in zip(model.graph.node, NODES, strict=True):
        node.name = name
    return model


def engine(*, slow=None, detailed=True, fused=False, start=0, dtype="Half", unlike=False):
    """As TensorRT-RTX names layers: a product after its node, and any other kernel after its operators and place."""
    groups = [NODES[place : place + 2] for place in range(0, 8, 2)] if fused else [[node] for node in NODES]
    names = [
        f"{'__myl_Tanh' if 'Tanh' in nodes[-1] else nodes[0]}_myl0_{place}" for place, nodes in enumerate(groups, start)
    ]
    names = [name.replace("Tanh", f"Tanh{place}") if unlike else name for place, name in enumerate(names)]
    times = {
        name: len(nodes) + 3 * (f"/net/blocks/blocks.{slow}/act/Tanh" in nodes)
        for name, nodes in zip(names, groups, strict=True)
    }
    layers = [
        {
            "Name": name,
            "Inputs": [{"Datatype": dtype}],
            "Metadata": "\x1f".join(f"[ONNX Layer: {node}]" for node in nodes),
        }
        for name, nodes in zip(names, groups, strict=True)
    ]
    return {"fault": f"layers = {times}", **({"layers": json.dumps({"Layers": layers})} if detailed else {})}


@pytest.mark.parametrize(
    ("before", "after", "first"),
    [
        ({}, {"start": 5}, "net.blocks.2   2.000 -> 5.000 ms, most in /net/blocks/blocks.2/act/Tanh"),
        ({}, {"fused": True}, "net.blocks.2   2.000 -> 5.000 ms"),
        (
            {"detailed": False},
            {"detailed": False, "start": 5},
            "net.blocks.2   2.000 -> 5.000 ms, most in __myl_Tanh",
        ),
        ({"detailed": False}, {}, "net.blocks.2   2.000 -> 5.000 ms"),
        (UNLIKE, UNLIKE, "from net.blocks.2 to net.blocks.3   1.000 -> 4.000 ms, most in __myl_Tanh5"),
    ],
)
def test_timing_and_diff_name_the_block_that_got_slower(plan, check, cli, tmp_path, before, after, first):
    plan("m", blocks(), {"x": models.bounds([4, 8])}, **engine(**before))
    recorded = check("timing", update_timings=True)
    plan("m", blocks(), {"x": models.bounds([4, 8])}, **engine(slow=2, **after))
    slower = check("timing")
    assert (recorded.outcome, slower.outcome) == ("passed", "failed")
    for folder, result in (("before", recorded), ("report", slower)):
        report = Report("0", "2026-01-01T00:00:00+00:00", 1, False, [result])
        write_report(Overview(report, registry()), tmp_path / folder)
    done = cli("diff", "before", "report", "--html", "diff.html")
    assert done.code == 1 and all(f"100%  {first}" in text for text in (slower.message, done.text))
    for page in ("diff.html", "report/report.html"):
        chart = (tmp_path / page).read_text().partition("Time by part")[2]
        assert re.search('class="name"[^>]*>(.*?)<', chart)[1] == first.partition("   ")[0]


def test_an_engine_that_should_be_fp16_and_is_not_is_noted(plan, check, cli):
    path = plan("m_fp16", blocks(), models.ROWS, **engine(dtype="Float"))
    words = "It should be FP16 (from the file's name), but 100% of its time goes to float32 layers"
    assert words in check("timing", update_timings=True).notes[0] and words in cli("bench", path, "--layers").text
    plan("m_fp16", blocks(), models.ROWS, **engine())
    assert check("timing", update_timings=True).notes == ["Recorded a baseline for Double GPU."]


def test_with_no_layers_the_size_of_the_weights_shows_float32(plan, check):
    model = make_model("(float[n,8] x) => (float[n,40000] y) { y = MatMul(x, w) }", w=models.weights(0, 8, 40000))
    for size, notes in ((1_280_000, 1), (640_000, 0)):
        plan("m_fp16", model, {"x": models.bounds([1, 8])}, weight_bytes=size)
        assert (
            len([note for note in check("timing", update_timings=True).notes if "as they would in float32" in note])
            == notes
        )


@pytest.mark.contract
def test_bench_lists_the_layers(plan, cli, tmp_path):
    done = cli("bench", plan("m", blocks(), models.ROWS), "--layers", "--shape", "x=4x8", "--json", "b.json")
    layers = json.loads((tmp_path / "b.json").read_text())["measurements"][0]["layers"]
    assert done.code == 0 and layers and all(layer["name"][:70] in done.text for layer in layers)
    assert sum(layer["milliseconds"]["given"] for layer in layers) > 0


@pytest.mark.parametrize(
    ("name", "node"),
    [
        ("Conv_0 + Relu_1", "Conv_0"),
        ("PWN(Relu_1, Add_2) [profile 1]", "Add_2"),
        ("Reformatting CopyNode for Input Tensor 0 to Conv_0 + Relu_1", "Conv_0"),
        ("{ForeignNode[Relu_1...Add_2]}", "Add_2"),
        ("__myl_AddRelu_myl0_3", ""),
    ],
)
def test_nodes_are_read_from_a_layers_name(tmp_path, name, node):
    model = make_model("(float[1,1,2] x) => (float[1,1,2] y) { a = Conv(x, x)  b = Relu(a)  y = Add(b, b) }")
    for number, own in enumerate(model.graph.node):
        own.name = f"{own.op_type}_{number}"
    onnx.save(model, tmp_path / "m.onnx")
    assert Blocks([tmp_path / "m.onnx"]).layers([ProfiledLayer(name, 1.0)], "opt")[0].node == node


def test_the_dynamo_exporters_blocks_come_from_its_metadata(tmp_path):
    model = models.dense()
    scopes = "['', 'net', 'net.layers.11', 'net.layers.11.fc', 'linear']"
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    onnx.save(model, tmp_path / "m.onnx")
    layers = Blocks([tmp_path / "m.onnx"]).layers([ProfiledLayer("kernel", 1.0, ("node_of_b",))], "opt")
    assert layers[0].block == "net.layers.11"


@pytest.mark.parametrize(("factor", "outcome"), [(1.15, "inconclusive"), (1.4, "failed")])
def test_the_gate_fails_a_data_dependent_engine_that_takes_far_longer(plan, check, factor, outcome):
    plan("m", demo.detector(), models.ANCHORS, fault="milliseconds = 20")
    assert check("timing", update_timings=True).outcome == "passed"
    plan("m", demo.detector(), models.ANCHORS, fault=f"milliseconds = {20 * factor}")
    assert check("timing").outcome == outcome


@pytest.fixture(scope="module")
def second_worker():
    with Worker() as worker:
        yield worker


def lent(worker):
    """Gives a worker that only frees its engine when it is closed, since starting another takes a second."""
    return SimpleNamespace(request=worker.request, admit=worker.admit, close=lambda: worker.release(Path()))


@pytest.fixture
def pair(plan, cli, tmp_path, monkeypatch, worker, second_worker):
    def old_or_new(timeout, **options):
        if options.get("python"):
            return Worker(timeout, **options)
        return lent(second_worker if options else worker)

    for each in (worker, second_worker):  # A worker ends with the thread that has started it, so this one must.
        each.request(tmp_path, tuple)
    monkeypatch.setattr("trtcheck.cli.bench.Worker", lambda timeout: contextlib.nullcontext(lent(worker)))
    monkeypatch.setattr("trtcheck.cli.bench.pair.Worker", old_or_new)

    def run(old, new, *words, model=None, profile=models.ROWS, old_profile=None, **header):
        first = plan("old", model or models.doubler(), old_profile or profile, fault=old, **header)
        second = plan("new", model or models.doubler(), profile, fault=new)
        done = cli("bench", first, second, "--warm-up", 1, "--json", "pair.json", *words)
        done.rows = PAIR_FORMAT.read(tmp_path / "pair.json").measurements if done.code < 2 else None
        return done

    return run


@pytest.mark.parametrize(("factor", "verdict"), [(1.02, "slower"), (1, "same"), (0.9, "faster")])
def test_turns_cancel_a_drift_that_is_larger_than_the_change(pair, tmp_path, factor, verdict):
    """Both engines slow down with every call that either makes."""
    drift = f"with open({str(tmp_path / 'calls')!r}, 'a') as f:\n f.write('.')\n milliseconds = (5 + f.tell() / 500) * "
    done = pair(drift + "1", drift + str(factor), "--shape", "x=4x8")
    assert [(row.method, row.verdict) for row in done.rows] == [("queued", verdict), ("graph", verdict)]
    assert done.code == (verdict == "slower") and done.rows[0].old[-1] > 1.2 * done.rows[0].old[0]
    assert all(row.low <= row.ratio <= row.high and row.ratio == pytest.approx(factor, abs=0.003) for row in done.rows)


def test_where_one_load_of_an_engine_happens_to_lie_does_not_decide(pair, tmp_path):
    first = f"state.setdefault('first', not os.path.exists({str(tmp_path / 'seen')!r}))\nopen({str(tmp_path / 'seen')!r}, 'w').close()"
    done = pair("milliseconds = 5", f"{first}\nmilliseconds = 5.1 if state['first'] else 5", "--shape", "x=4x8")
    assert [row.verdict for row in done.rows] == ["same", "same"] and max(done.rows[0].new) == pytest.approx(5.1)


@pytest.mark.parametrize(("factor", "verdict"), [(2, "slower"), (1.05, "same")])
def test_a_data_dependent_shape_gets_a_verdict(pair, factor, verdict):
    times = "milliseconds = 5", f"milliseconds = {5 * factor}"
    done = pair(*times, "--shape", "features=9x8", model=demo.detector(), profile=models.ANCHORS)
    assert [(row.method, row.verdict) for row in done.rows] == [("single", verdict)]


def test_a_shape_that_the_old_engine_lacks_is_named(pair):
    done = pair("", "", "--no-cuda-graph", old_profile={"x": models.bounds([1, 8], [2, 8], [4, 8])})
    assert [row.corner for row in done.rows] == ["min", "opt"] and "Not timed: x float32[16,8]" in done.text


@pytest.mark.skipif(sys.platform == "win32", reason="The other Python is a shell script.")
def test_the_old_engine_runs_under_its_own_python(pair, tmp_path):
    (python := tmp_path / "python").write_text(
        f"#!/bin/sh\nDOUBLE_VERSION=10.3 PYTHONPATH='{os.environ['PYTHONPATH']}' exec '{sys.executable}' \"$@\"\n"
    )
    python.chmod(0o755)
    assert "pass --old-python" in pair("", "", version="10.3").text
    done = pair("", "", "--old-python", "./python", "--shape", "x=4x8", version="10.3")
    assert (
        done.code == 0 and "old.engine on TensorRT 10.3," in done.text and "new.engine on TensorRT 10.16" in done.text
    )
    assert re.search(r"It ran under \S*python\.", pair("", "", "--old-python", python, version="10.0").text)
    python.write_text(f"#!/bin/sh\nexec '{sys.executable}' -S \"$@\"\n")
    assert "lacks a library (ModuleNotFoundError" in pair("", "", "--old-python", python).text


def test_the_interval_holds_the_true_ratio_as_often_as_it_says():
    rng = random.Random(0)
    for count in (8, 16, 32):
        found = [Ratio.of([1.5 * rng.lognormvariate(0, 0.1) for _ in range(count)]) for _ in range(2000)]
        assert 0.985 <= sum(ratio.low <= 1.5 <= ratio.high for ratio in found) / 2000 < 1
    assert [Ratio(*three).verdict(0.01) for three in ((1.02, 1.006, 1.03), (1.02, 1.0, 1.03), (1.009, 0.99, 1.019), (1.0, 0.97, 1.01), (0.98, 0.9, 0.99))] == ["slower", "unsure", "same", "unsure", "faster"]  # fmt: skip
    assert Ratio.of([1.0] * 14 + [3.0, 0.2]).verdict(0.01) == "same"
