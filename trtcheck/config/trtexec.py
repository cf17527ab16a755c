"""Finding an engine's trtexec command in a log, a script or a command line."""

import fnmatch
import functools
import itertools
import json
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from trtcheck.config import scripts
from trtcheck.config.settings import ShapeRange, Target, is_command_line
from trtcheck.core import CORNERS, ConfigError, Shape, files, nearby

# A line goes on, as a wrapped one does, up to trtexec's next message or its help text.
_REST = r".*(?:\n(?!.*(?:&&&& |\[[VIWEF]\]|=== Model)).*)*"
_MARK = re.compile(rf"&&&& (?P<status>RUNNING|PASSED|FAILED) TensorRT[^#&]*#\s+(?P<command>{_REST})")
_PRECISION = re.compile(r"\] Precision:\s+(FP32[\w+\n]*)")
_ENDINGS = ("FAILED", "RUNNING", "PASSED")
_FLAG = re.compile(r"--\w+(=.*)?")
_LOWER = ("fp16", "bf16", "int8")
_NAME_THE_LOG = "Name the whole log as trtexec wrote it, or write out the command."
_BY_VARIABLE = 1
"""A path has this likeness if only a variable makes it fit. Its command stays a candidate beside better ones."""
_SHAPES = {f"--{corner}Shapes": corner for corner in CORNERS}
# A variable in one of these leaves no doubt about the engine.
_PATHS = ("--onnx", "--saveEngine", "--timingCacheFile", "--export")


@dataclass(frozen=True)
class Command:
    """Holds one call of trtexec. With no words, it stands for an engine that has none."""

    words: tuple[str, ...] = ()
    """These follow the program."""
    origin: str = ""
    folder: Path = Path()
    """Its paths are looked for from here."""
    ending: str = ""
    """This is the last that its log says of it."""

    def __contains__(self, flag: str) -> bool:
        return bool(self.values(flag))

    @functools.cached_property
    def flags(self) -> list[tuple[str, str]]:
        return [(flag, value) for flag, _, value in (word.partition("=") for word in self.words)]

    @property
    def line(self) -> str:
        return shlex.join(["trtexec", *self.words])

    def values(self, *flags: str) -> list[str]:
        return [value for flag, value in self.flags if flag in flags]

    def pairs(self, flag: str, text: str) -> dict[str, str]:
        """Reads `name:value,name:value`. A name may have colons, and single quotes around it."""
        parts = [entry.rpartition(":") for entry in text.split(",") if entry]
        if not all(name for name, _, _ in parts):
            raise self.unreadable(flag, text)
        return {name.strip("'"): value for name, _, value in parts}

    def unreadable(self, flag: str, text: str) -> ConfigError:
        return ConfigError(f"{self.origin}: trtexec takes no {flag}={text}. Correct it, or name the build's log.")

    @property
    def precisions(self) -> frozenset[str]:
        """Gives what it lets TensorRT 10 lower a float32 graph to. FP8 and INT4 come only from Q/DQ nodes."""
        names = {name for name in _LOWER if f"--{name}" in self or "--best" in self}
        if set(self.values("--useDLACore")) - {"-1"} and "int8" not in names:  # A DLA has no float32.
            names.add("fp16")
        return frozenset(() if "--stronglyTyped" in self else names)

    @property
    def stated_precisions(self) -> frozenset[str] | None:
        """A few flags by themselves are not the whole command, so that none lowers the precision says nothing."""
        return self.precisions if self.precisions or "--onnx" in self else None

    def profiles(self, inputs: Sequence[str]) -> tuple[dict[str, ShapeRange], ...]:
        """Each --profile is followed by its shapes. With no others, trtexec builds for those that it runs."""
        given: dict[str, dict[str, dict[str, Shape]]] = {}
        index = "0"
        for flag, text in self.flags:
            if flag == "--profile":
                index = text
            elif flag in _SHAPES:
                given.setdefault(index, {})[_SHAPES[flag]] = self._shapes(flag, text, inputs)
        if not given and "--shapes" in self:
            given[index] = {"opt": self._shapes("--shapes", self.values("--shapes")[-1], inputs)}
        return tuple(_ranges(given[index]) for index in sorted(given, key=lambda index: (len(index), index)))

    def _shapes(self, flag: str, text: str, inputs: Sequence[str]) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for name, sizes in sorted(self.pairs(flag, text).items(), key=lambda pair: "*" not in pair[0]):
            if not re.fullmatch(r"scalar|-?\d+(x-?\d+)*", sizes):
                raise self.unreadable(flag, text)
            shapes |= dict.fromkeys(matching(name, inputs) or [name], tuple(map(int, re.findall(r"-?\d+", sizes))))
        return shapes


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """A star stands for anything, and no other character is special."""
    expression = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL)
    return [name for name in names if expression.fullmatch(name)]


def _ranges(corners: dict[str, dict[str, Shape]]) -> dict[str, ShapeRange]:
    """Fills in the corners that are left out, as trtexec does."""
    low, opt, high = (corners.get(corner, {}) for corner in CORNERS)
    usual = low | high | opt
    return {name: ShapeRange(low.get(name, shape), high.get(name, shape), shape) for name, shape in usual.items()}


def command_of(target: Target, shared: Path | None = None) -> Command | None:
    """`shared` is a file for all engines, so a command in it must name this one."""
    told = target.settings.build.trtexec
    origin = where = target.where("build", "trtexec")
    path = Path(told) if told else shared
    if told and is_command_line(told):
        text = f"trtexec {told}" if told.lstrip().startswith("--") else told
        commands = _commands(text, origin, target.config.parent if target.config else target.folder)
    elif path:
        files.require_content(path)
        origin = nearby(path)
        commands = _commands_in(path.read_bytes(), origin, path.parent)
    else:
        return None
    if not (candidates := _candidates(commands, target, origin)):
        return None
    advice = f"Name the log of the build, or write out its command, under {where}."
    if candidates[0].ending:
        # A later build of the same files has written over an earlier one.
        best = max((command.ending for command in candidates), key=_ENDINGS.index)
        last = {str(each.values("--onnx", "--saveEngine")): each for each in candidates if each.ending == best}
        candidates = list(last.values())
    for word in (word for command in candidates for word in command.words):
        if not _FLAG.fullmatch(word) or '"' in word or (scripts.VARIABLE.search(word) and not word.startswith(_PATHS)):
            raise ConfigError(f"{origin} does not tell for certain what {word} stands for. {advice}")
    if len(set(candidates)) > 1:
        raise ConfigError(
            f"{origin} has {len(candidates)} trtexec commands that may have built {target.engine.name}. {advice}"
        )
    if candidates[0].ending == "FAILED":
        raise ConfigError(f"{origin}: each trtexec command for {target.engine.name} has FAILED. {advice}")
    return candidates[0]


@functools.lru_cache(1)  # Hundreds of engines may share one log.
def _commands_in(data: bytes, origin: str, folder: Path) -> list[Command]:
    from rich.text import Text  # pytest loads this module for every run, and most need no rich.

    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text:
        raise ConfigError(f"{origin} is no text, or mixes two encodings. Save the log again as UTF-8.")
    lines = (Text.from_ansi(line).plain if "\x1b" in line else line for line in text.splitlines())
    return _commands("\n".join(lines), origin, folder)


def _commands(text: str, origin: str, folder: Path) -> list[Command]:
    logged = list(_logged(text, origin, folder))
    return logged or [Command(tuple(words), origin, folder) for words in scripts.trtexec_calls(text, origin)]


def _logged(text: str, origin: str, folder: Path) -> Iterator[Command]:
    """trtexec prints its command when it starts and when it ends, and the two must agree."""
    marks = list(_MARK.finditer(text))
    starts = [mark for mark in marks if mark["status"] == "RUNNING"] or marks
    ends = [mark for mark in marks if mark not in starts]
    for start in starts:
        end = next((end for end in ends if end.start() > start.start() and _repeats(end, start)), None)
        line = start["command"].strip()
        if not end and ("\n" in line or len(ends) >= len(starts)):
            raise ConfigError(
                f"{origin}: a trtexec command may be wrapped or cut off, and no PASSED line repeats it. {_NAME_THE_LOG}"
            )
        # The words are not quoted, so a path with a space ends only at the next flag.
        words = re.split(r"\s+(?=--\w)", re.sub(r"\n(?!--)", "", line))[1:]
        command = Command(tuple(words), origin, folder, (end or start)["status"])
        _check_precision(command, text[start.end() : end and end.start()])
        yield command


def _repeats(end: re.Match[str], start: re.Match[str]) -> bool:
    """The two may be wrapped at different places, and other programs' lines may follow the end."""
    lines = end["command"].replace(" ", "").splitlines()
    return "".join(start["command"].split()) in itertools.accumulate(lines)


def _check_precision(command: Command, output: str) -> None:
    """Builds that ran side by side share their output, so one line that agrees is enough."""
    lines = [line.replace("\n", "") for line in _PRECISION.findall(output)]
    # trtexec prints no FP16 for a DLA, and for --best only what the GPU has.
    spelt = {name for name in command.precisions if f"--{name}" in command}
    printed = [{name for name in _LOWER if name.upper() in line} for line in lines]
    if printed and not any(spelt <= names <= command.precisions for names in printed):
        raise ConfigError(
            f"{command.origin} says `Precision: {lines[0]}`, which `{command.line}` does not ask for. {_NAME_THE_LOG}"
        )


def _candidates(commands: Sequence[Command], target: Target, origin: str) -> list[Command]:
    """Gives the commands that may have built the engine, by what they save or else by what they read."""
    graph = Path(target.settings.build_from or target.onnx or "")
    is_its_own = target.settings.build.trtexec
    if not (commands := [command for command in commands if "--loadEngine" not in command]):
        raise ConfigError(f"{origin} has no trtexec command that builds an engine. Name the build's log or script.")

    def by_engine(command: Command) -> int:
        score = _likeness(command, "--saveEngine", target.engine)
        # That a variable fits the engine says nothing if the command reads another model.
        is_ruled_out = score == _BY_VARIABLE and "--onnx" in command and not _likeness(command, "--onnx", graph)
        return 0 if is_ruled_out else score

    def by_graph(command: Command) -> int:
        return _likeness(command, "--onnx", graph) if is_its_own or "--saveEngine" not in command else 0

    for fit in (by_engine, by_graph):
        if most := max(map(fit, commands)):
            return [command for command in commands if fit(command) in (most, _BY_VARIABLE)]
    if is_its_own and len({tuple(command.values("--saveEngine")) for command in commands}) > 1:
        raise ConfigError(
            f"{origin} builds several engines, and none is called {target.engine.name}. "
            f"Put this one's command under {target.where('build', 'trtexec')}."
        )
    return commands if is_its_own else []


def _likeness(command: Command, flag: str, path: Path) -> int:
    """The score rises with each part, from the end, that the flag's path shares with this one."""
    if flag not in command:  # A variable may hold the whole flag.
        return _BY_VARIABLE if any(map(scripts.VARIABLE.match, command.words)) else 0
    score = 0
    for theirs, ours in zip(reversed(as_path(command.values(flag)[0]).parts), reversed(path.parts), strict=False):
        if theirs == ours:
            score += 2
        elif fnmatch.fnmatchcase(ours, scripts.VARIABLE.sub("*", theirs)):
            score = score or _BY_VARIABLE
        else:
            break
    return score


@functools.cache
def as_path(text: str) -> PurePosixPath:
    """The command may have run on Windows."""
    return PurePosixPath(text.replace("\\", "/"))
