"""Self-contained pages. Jinja escapes every value, and the page's policy lets it load nothing."""

import base64
import functools
import hashlib
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from trtcheck.core import text
from trtcheck.report import changes, charts
from trtcheck.report.overview import Overview, detected


@functools.cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("trtcheck.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
    )


def _render(template: str, **values: Any) -> bytes:
    script = (resources.files("trtcheck.report") / "templates/page.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return _environment().get_template(template).render(script=Markup(script), script_hash=digest, **values).encode()


def report_page(overview: Overview) -> bytes:
    return _render(
        "report.html",
        report=overview.report,
        environment=changes.environment(overview.report),
        overview=overview,
        charts=charts,
        detected=detected,
        size=text.size,
        ms=text.milliseconds,
    )


def diff_page(found: Sequence[changes.Change], surroundings: Sequence[str], conclusion: str) -> bytes:
    """`conclusion` is empty if there is no regression."""
    return _render(
        "diff.html",
        changes=found,
        surroundings=surroundings,
        conclusion=conclusion,
        head=changes.HEAD,
        charts=charts,
        ms=text.milliseconds,
    )
