"""The worker's own host memory, where the C library and the system let it be seen."""

import contextlib
import ctypes
import mmap
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_GROWTH = 64 << 20


def _libc(function: str, *arguments: int) -> None:
    with contextlib.suppress(AttributeError, OSError, TypeError):
        getattr(ctypes.CDLL(None), function)(*arguments)


def keep_between_cases() -> None:
    """Tensors of a few megabytes would otherwise go back to the system, and be paged in anew, at every case."""
    _libc("mallopt", _M_MMAP_THRESHOLD, 32 << 20)
    _libc("mallopt", _M_TRIM_THRESHOLD, 256 << 20)


class Watch:
    """Tells when engines that are gone have left too much behind. A library's leak ends only with its process."""

    def __init__(self) -> None:
        self._sizes: list[int] = []

    def has_grown(self) -> bool:
        """Ask between engines."""
        _libc("malloc_trim", 0)
        try:
            size = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        except OSError:
            return False
        # A leap is a library starting up, as the compiler does for the first context. A leak is the many small steps.
        self._sizes.append(size)
        steps = (after - before for before, after in zip(self._sizes, self._sizes[1:], strict=False))
        return (
            sum(step for step in steps if abs(step) < _GROWTH / 2) > _GROWTH or size > 2 * self._sizes[0] + 16 * _GROWTH
        )
