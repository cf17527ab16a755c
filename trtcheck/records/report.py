"""report.json."""

from pathlib import Path

from trtcheck.core import Drift, ErrorMap, Figure, Layer, Report, Result, Score, SizesTried, Timing, Trial
from trtcheck.records.formats import Document, Format
from trtcheck.records.golden import FIGURE_FIELDS
from trtcheck.records.timings import LAYER_FIELDS, TIMING_FIELDS

NAME = "report.json"


def _to_version_2(report: Document) -> None:
    """Version 1 had a failure's headline and the precision's name only inside longer texts."""
    for result in report["results"]:
        result["precision_name"] = result.get("precision", "").partition(" ")[0]
        if result.get("outcome") == "failed":
            title = result.get("message", "").partition("\n")[0].removesuffix(result.get("runtime", ""))
            result["headline"] = title.split(f", profile {result['profile']}: ", 1)[-1].rstrip()


def _to_version_3(report: Document) -> None:
    """Earlier runs did not measure their coverage."""
    for result in report["results"]:
        result |= {"sizes": {}, "unexercised": []}


def _to_version_4(report: Document) -> None:
    """Earlier runs did not note what they compared, so that goes by the check."""
    for result in report["results"]:
        result["is_compared"] = result["check"] in ("accuracy", "golden") and bool(result.get("counts", {}).get("ok"))


def _to_version_5(report: Document) -> None:
    """Earlier runs did not time layers."""


def _to_version_6(report: Document) -> None:
    """A pass is no longer marked as weak, so what was said of one becomes a note."""
    for result in report["results"]:
        result["notes"] = [*(f"weak: {text}" for text in result.pop("weak", ())), *result.get("notes", ())]


_FIELDS = {
    Report: "trtcheck started seed interrupted problems results",
    Result: "engine profile check outcome headline message runtime reference precision precision_name environment "
    "bounds seconds counts worst has_medians typical_error detects is_compared is_unchecked quality drift dims "
    "sizes unexercised trials inferred notes not_checked timings baselines layers baseline_layers "
    "engine_bytes device_memory_bytes bundle error_map",
    Score: "error allowed allowed_peak",
    SizesTried: "valid tried in_all_runs",
    Figure: FIGURE_FIELDS,
    Drift: "output step error allowed",
    Trial: "sizes status used",
    Timing: TIMING_FIELDS,
    Layer: LAYER_FIELDS,
    ErrorMap: "tensor shape cells",
}
FORMAT = Format(
    "report",
    Report,
    _FIELDS,
    migrations=[_to_version_2, _to_version_3, _to_version_4, _to_version_5, _to_version_6],
)


def read_report(path: Path) -> Report:
    return FORMAT.read(path / NAME if path.is_dir() else path)
