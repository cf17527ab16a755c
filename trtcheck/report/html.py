"""Self-contained pages. Jinja escapes every value, and the page's policy lets it load nothing."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path

import jinja2

from trtcheck.core import text
from trtcheck.report import changes, charts, layers
from trtcheck.report.history import SPELT, History, stretches
from trtcheck.report.overview import Overview, detected, doubts_on, mark, notes_on, shortened

_TEMPLATES = Path(__file__).with_name("templates")
_SCRIPT = (_TEMPLATES / "page.js").read_text(encoding="utf-8")
_JINJA = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_TEMPLATES),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: text.printable(value) if type(value) is str else value,
)
_JINJA.globals.update(
    script=_SCRIPT,
    script_hash=base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode(),
    charts=charts,
    detected=detected,
    doubts_on=doubts_on,
    layers=layers,
    mark=mark,
    notes_on=notes_on,
    shortened=shortened,
    percent=text.percent,
    size=text.size,
    ms=text.milliseconds,
)


def report_page(overview: Overview) -> bytes:
    page = _JINJA.get_template("report.html")
    return page.render(overview=overview, environment=changes.environment(overview.report)).encode()


def history_page(history: History) -> bytes:
    return _JINJA.get_template("history.html").render(history=history, spelt=SPELT, stretches=stretches).encode()


def diff_page(found: Sequence[changes.Change], surroundings: Sequence[str], conclusion: str) -> bytes:
    """`conclusion` is empty if there is no regression."""
    page = _JINJA.get_template("diff.html")
    return page.render(changes=found, surroundings=surroundings, conclusion=conclusion, head=changes.HEAD).encode()
