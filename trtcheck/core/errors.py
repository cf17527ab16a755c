"""Errors whose message is all that a user needs: what, where, and what to do next."""

from collections.abc import Iterable


def indented(first: str, *rest: str) -> str:
    return "\n  ".join([first, *rest])


class TrtcheckError(Exception):
    """Every error that trtcheck raises on purpose is one. Its arguments are a summary, then lines of detail."""

    @property
    def summary(self) -> str:
        return str(self.args[0]) if self.args else ""

    @property
    def details(self) -> tuple[str, ...]:
        return tuple(map(str, self.args[1:]))

    def __str__(self) -> str:
        return indented(self.summary, *self.details)


class ConfigError(TrtcheckError):
    """An option, a folder or trtcheck.toml is wrong. pytest exits with 4."""


class LoadError(TrtcheckError):
    """A plan, an ONNX file or a library cannot be loaded."""


class InputError(TrtcheckError, ValueError):
    """The tensors passed to a call do not fit the engine."""


class UnfitError(InputError, ConfigError):
    """No profile takes the tensors."""


class RunError(TrtcheckError):
    """A runtime refused or failed a call."""


class DeviceMemoryError(RunError):
    """The GPU had no room for a call."""


class RecordError(TrtcheckError):
    """A stored golden, timing, bundle or report cannot be read or written."""


class Fatal(BaseException):
    """The worker cannot go on: a CUDA fault poisons its process for good. No `except Exception` may hide that.

    Its arguments are the kind of the finding, and its cause.
    """


def suggest(word: str, known: Iterable[str]) -> str:
    """Gives a sentence that points from a wrong name to the right one."""
    from difflib import get_close_matches

    names = {name.lower(): name for name in known}
    if close := get_close_matches(word.lower(), names, n=1):
        return f"Did you mean {names[close[0]]!r}?"
    if not names:
        return "There are none."
    listed = sorted(names.values())
    return f"Choose from {', '.join(map(repr, listed[:16]))}{', ...' if len(listed) > 16 else '.'}"
