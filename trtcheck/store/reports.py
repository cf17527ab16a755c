"""report.json."""

import re
from pathlib import Path

from trtcheck.core import Drift, Figure, Layer, Report, Result, Score, Timing
from trtcheck.core.results import ErrorMap, SizesTried, Trial
from trtcheck.store.baselines import LAYER_FIELDS, TIMING_FIELDS
from trtcheck.store.formats import Document, Format
from trtcheck.store.goldens import FIGURE_FIELDS

NAME = "report.json"


def _to_version_2(report: Document) -> None:
    """Version 1 had a failure's headline and the precision's name only inside longer texts."""
    for result in report["results"]:
        result["precision_name"] = result.get("precision", "").partition(" ")[0]
        if result.get("outcome") == "failed":
            title = result.get("message", "").partition("\n")[0].removesuffix(result.get("runtime", ""))
            result["headline"] = title.split(f", profile {result['profile']}: ", 1)[-1].rstrip()


def _to_version_4(report: Document) -> None:
    """Earlier runs did not note what they compared, so that goes by the check."""
    for result in report["results"]:
        result["is_compared"] = result["check"] in ("accuracy", "golden") and bool(result.get("counts", {}).get("ok"))


def _to_version_6(report: Document) -> None:
    """A pass is no longer marked as weak, so what was said of one becomes a note."""
    for result in report["results"]:
        result["notes"] = [*(f"weak: {text}" for text in result.pop("weak", ())), *result.get("notes", ())]


_FIELDS = {
    Report: "trtcheck started seed interrupted problems results",
    Result: "engine profile check outcome headline message runtime reference precision precision_name environment "
    "bounds seconds counts worst coverage.has_medians coverage.typical_error coverage.detects is_compared is_unchecked "
    "quality drift dims coverage.sizes coverage.unexercised trials inferred notes not_checked speed.timings "
    "speed.baselines speed.layers speed.baseline_layers speed.engine_bytes speed.device_memory_bytes bundle error_map",
    Score: "error allowed allowed_peak",
    SizesTried: "valid tried in_all_runs",
    Figure: FIGURE_FIELDS,
    Drift: "output step error allowed",
    Trial: "sizes status used",
    Timing: TIMING_FIELDS,
    Layer: LAYER_FIELDS,
    ErrorMap: "tensor shape cells",
}


def _group(report: Document) -> None:
    """The file has a check's own figures beside the rest of its result."""
    for result in report["results"]:
        for group, name in re.findall(r"(\w+)\.(\w+)", _FIELDS[Result]):
            if name in result:
                result.setdefault(group, {})[name] = result.pop(name)


FORMAT = Format(
    "report",
    Report,
    _FIELDS,
    version=6,
    migrations={2: _to_version_2, 4: _to_version_4, 6: _to_version_6},
    arrange=_group,
)


def read_report(path: Path) -> Report:
    return FORMAT.read(path / NAME if path.is_dir() else path)
