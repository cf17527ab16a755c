"""The format of report.json."""

import re
from dataclasses import replace
from pathlib import Path

from trtcheck.core import Drift, Figure, Layer, LayerComparison, LayerError, Report, Result, Score, Timing
from trtcheck.core.results import ErrorMap, SizesTried, Trial
from trtcheck.store.baselines import LAYER_FIELDS, TIMING_FIELDS
from trtcheck.store.goldens import FIGURE_FIELDS
from trtcheck.store.storage import Document, Format

NAME = "report.json"


_FIELDS = {
    Report: "trtcheck started seed interrupted problems results",
    Result: "engine profile check outcome headline message runtime reference precision precision_name environment "
    "bounds seconds counts worst coverage.has_medians coverage.typical_error coverage.detects is_compared is_unchecked "
    "quality drift dims coverage.sizes coverage.unexercised trials inferred notes not_checked speed.timings "
    "speed.baselines speed.layers speed.baseline_layers speed.engine_bytes speed.device_memory_bytes bundle error_map "
    "inside known digests",
    Score: "error allowed allowed_peak",
    SizesTried: "valid tried in_all_runs",
    Figure: FIGURE_FIELDS,
    Drift: "output step error allowed",
    Trial: "sizes status used",
    Timing: TIMING_FIELDS,
    Layer: LAYER_FIELDS,
    LayerComparison: "subject against call layers offered quantizes",
    LayerError: "tensor label nodes error allowed so_far fault",
    ErrorMap: "tensor shape cells",
}
_GROUPED = re.findall(r"(\w+)\.(\w+)", _FIELDS[Result])


def _migrate(report: Document, version: int) -> None:
    for result in report["results"]:
        # Version 1 had a failure's headline and the precision's name only inside longer texts, and lacked `detects`.
        if version < 2:
            result["precision_name"] = result.get("precision", "").partition(" ")[0]
            if result.get("outcome") == "failed":
                title = result.get("message", "").partition("\n")[0].removesuffix(result.get("runtime", ""))
                result["headline"] = title.split(f", profile {result['profile']}: ", 1)[-1].rstrip()
        # Version 2 lacked `sizes` and `unexercised`, which have defaults.
        # Version 3 lacked `problems`, `quality` and `drift`, and did not note what was compared.
        if version < 4:
            has_cases = bool(result.get("counts", {}).get("ok"))
            result["is_compared"] = has_cases and result["check"] in ("accuracy", "golden")
        # Version 4 lacked `layers` and `baseline_layers`, which have defaults.
        # Version 5 lacked `has_medians` and `is_unchecked`. It could mark a pass as weak, which becomes a note.
        if version < 6:
            result["notes"] = [*(f"weak: {text}" for text in result.pop("weak", ())), *result.get("notes", ())]
        # Version 6 lacked `inside`, which has a default.
        # Version 7 lacked `known` and `digests`, which have defaults.
        # In every version, a check's own figures lie beside the rest of its result.
        for group, name in _GROUPED:
            if name in result:
                result.setdefault(group, {})[name] = result.pop(name)


def _keep_figures(report: Document, version: int) -> None:
    for result in report["results"]:
        for name in ("trials", "layers", "baseline_layers", "baselines", "inside", "drift", "error_map"):
            result.pop(name, None)
    _migrate(report, version)


FORMAT = Format("report", Report, _FIELDS, version=8, migrate=_migrate)
FIGURES = replace(FORMAT, migrate=_keep_figures)
"""It reads a report without its long lists, which is several times as fast."""


def read_report(path: Path) -> Report:
    return FORMAT.read(path / NAME if path.is_dir() else path)
