"""Finding an engine's trtexec command in a log, a script or a command line."""

import fnmatch
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from trtcheck.config import scripts
from trtcheck.config.settings import ShapeRange, Target, is_command_line
from trtcheck.core import CORNERS, Shape, files
from trtcheck.core.errors import ConfigError
from trtcheck.core.text import nearby

_LOGGED = re.compile(r"&&&& (RUNNING|PASSED|FAILED) TensorRT\S* [^#\n]*# (.*)")
_SHAPES = {f"--{corner}Shapes": corner for corner in CORNERS}
# A variable in one of these leaves no doubt about the engine.
_PATHS = ("--onnx", "--saveEngine", "--timingCacheFile", "--export")


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    """Those after the program."""
    origin: str
    folder: Path
    """From which its paths are looked for."""

    def __contains__(self, flag: str) -> bool:
        return bool(self.values(flag))

    @property
    def flags(self) -> list[tuple[str, str]]:
        return [(flag, value) for flag, _, value in (word.partition("=") for word in self.words)]

    @property
    def line(self) -> str:
        return shlex.join(["trtexec", *self.words])

    def values(self, *flags: str) -> list[str]:
        return [value for flag, value in self.flags if flag in flags]

    def pairs(self, flag: str, text: str) -> dict[str, str]:
        """Of `name:value,name:value`. A name may have colons, and single quotes around it."""
        parts = [entry.rpartition(":") for entry in text.split(",") if entry]
        if not all(name for name, _, _ in parts):
            raise self.unreadable(flag, text)
        return {name.strip("'"): value for name, _, value in parts}

    def unreadable(self, flag: str, text: str) -> ConfigError:
        return ConfigError(f"{self.origin}: trtexec takes no {flag}={text}. Correct it, or name the build's log.")

    @property
    def precisions(self) -> frozenset[str]:
        """What it lets TensorRT 10 lower a float32 graph to. FP8 and INT4 come only from Q/DQ nodes."""
        named = {name for name in ("fp16", "bf16", "int8") if f"--{name}" in self}
        return frozenset(() if "--stronglyTyped" in self else named | ({"fp16", "int8"} if "--best" in self else set()))

    def profiles(self, inputs: Sequence[str]) -> tuple[dict[str, ShapeRange], ...]:
        """Each --profile is followed by its shapes. With no others, trtexec builds for those that it runs."""
        given: dict[str, dict[str, dict[str, Shape]]] = {}
        index = "0"
        for flag, text in self.flags:
            if flag == "--profile":
                index = text
            elif flag in _SHAPES:
                given.setdefault(index, {})[_SHAPES[flag]] = self._shapes(flag, text, inputs)
        for text in () if given else self.values("--shapes"):
            given[index] = {"opt": self._shapes("--shapes", text, inputs)}
        return tuple(_ranges(given[index]) for index in sorted(given, key=lambda index: (len(index), index)))

    def _shapes(self, flag: str, text: str, inputs: Sequence[str]) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for name, sizes in sorted(self.pairs(flag, text).items(), key=lambda pair: "*" not in pair[0]):
            if not re.fullmatch(r"scalar|-?\d+(x-?\d+)*", sizes):
                raise self.unreadable(flag, text)
            shapes |= dict.fromkeys(matching(name, inputs) or [name], tuple(map(int, re.findall(r"-?\d+", sizes))))
        return shapes


def matching(pattern: str, names: Sequence[str]) -> list[str]:
    """A star stands for anything, and no other character is special."""
    expression = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL)
    return [name for name in names if expression.fullmatch(name)]


def _ranges(corners: dict[str, dict[str, Shape]]) -> dict[str, ShapeRange]:
    """As trtexec fills in the corners that are left out."""
    ranges = {}
    for name in dict.fromkeys(name for shapes in corners.values() for name in shapes):
        own = {corner: shapes[name] for corner, shapes in corners.items() if name in shapes}
        opt = next(own[corner] for corner in ("opt", "max", "min") if corner in own)
        ranges[name] = ShapeRange(min=own.get("min", opt), opt=opt, max=own.get("max", opt))
    return ranges


def command_of(target: Target, shared: Path | None = None) -> Command | None:
    """`shared` is a file for all engines, so a command in it must name this one."""
    home, told = target.config.parent if target.config else target.folder, target.settings.build.trtexec
    if told and is_command_line(told):
        line = told if any(map(scripts.PROGRAM.fullmatch, told.replace("\\", "/").split())) else f"trtexec {told}"
        commands, is_log = _commands(line, target.where("build", "trtexec"), home)
    elif path := Path(told) if told else shared:
        files.require_content(path)
        # PowerShell saves a log as UTF-16, which without its zeros reads the same.
        text = path.read_text(encoding="utf-8-sig", errors="ignore").replace("\0", "")
        commands, is_log = _commands(text, nearby(path), path.parent)
    else:
        return None
    if not (best := _best(commands, target, is_its_own=bool(told))):
        return None
    if len({command.words for command in best}) > 1 and not is_log:
        raise ConfigError(
            f"{best[0].origin} has {len(best)} trtexec commands that may have built {target.engine.name}. "
            f"Put the one that did under {target.where('build', 'trtexec')}."
        )
    for word in best[-1].words:
        if scripts.VARIABLE.search(word) and not word.startswith(_PATHS):
            raise ConfigError(
                f"{best[-1].origin}: only running the script would tell what {word} stands for. "
                f"Name the build's log, or the command with its values, under {target.where('build', 'trtexec')}."
            )
    return best[-1]


def _best(commands: Sequence[Command], target: Target, *, is_its_own: bool) -> list[Command]:
    graph = Path(target.settings.build_from or target.onnx or "")

    def fit(command: Command) -> tuple[int, int]:
        saved, read = (command.values(flag) for flag in ("--saveEngine", "--onnx"))
        by_graph = _likeness(read[0], graph) if read and (is_its_own or not saved) else 0
        by_engine = _likeness(saved[0], target.engine) if saved else 0
        # That a variable fits the engine says nothing if the command reads another model.
        is_ruled_out = by_engine == 1 and read and not _likeness(read[0], graph)
        return 0 if is_ruled_out else by_engine, by_graph

    most = max(map(fit, commands))
    if not any(most) and is_its_own and len({tuple(command.values("--saveEngine")) for command in commands}) > 1:
        raise ConfigError(
            f"{commands[0].origin} builds several engines, and none is called {target.engine.name}. "
            f"Put this one's command under {target.where('build', 'trtexec')}."
        )
    return [command for command in commands if fit(command) == most and (any(most) or is_its_own)]


def _likeness(text: str, path: Path) -> int:
    """Higher for each part, from the end, that the two share. A variable fits anything, though less well."""
    score = 0
    for theirs, ours in zip(reversed(as_path(text).parts), reversed(path.parts), strict=False):
        if theirs != ours and not fnmatch.fnmatchcase(ours, scripts.VARIABLE.sub("*", theirs)):
            break
        score += 2 if theirs == ours else int(not score)
    return score


def as_path(text: str) -> PurePosixPath:
    """The command may have run on Windows."""
    return PurePosixPath(text.replace("\\", "/"))


def _commands(text: str, origin: str, folder: Path) -> tuple[list[Command], bool]:
    """Those that build, and whether the text is a log. Of a log's, the one to trust most comes last."""
    endings: dict[str, str] = {}
    for status, line in _LOGGED.findall(text):
        endings.pop(line.strip(), None)
        endings[line.strip()] = status
    lines = sorted(endings, key=lambda line: ("FAILED", "RUNNING", "PASSED").index(endings[line]))
    # A log has its words unquoted, so a path with a space ends only at the next flag.
    found = [re.split(r"\s+(?=--\w)", line)[1:] for line in lines] if lines else scripts.trtexec_calls(text, origin)
    commands = [Command(tuple(words), origin, folder) for words in found]
    if not (commands := [command for command in commands if "--loadEngine" not in command]):
        raise ConfigError(f"{origin} has no trtexec command that builds an engine. Name the build's log or script.")
    return commands, bool(lines)
