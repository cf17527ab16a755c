"""Reading trtexec's calls out of a script for sh, cmd, PowerShell, make or Docker, without running it."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from trtcheck.config import script_lines
from trtcheck.core.errors import ConfigError

PROGRAM = re.compile(r"[@+-]*((.*/)?(trtexec|tensorrt_rtx)(\.exe)?|\$\{?\w*trtexec\w*\}?)", re.IGNORECASE)
VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?:\[[@*]\])?\}|%(\w+)%|\$\{.*?\}|\$[@*]|`")
_ASSIGNMENT = re.compile(r"(\w+)(\+?)=(.*)", re.DOTALL)
_BEFORE_ASSIGNMENTS = {"export", "local", "readonly", "set", "then", "else", "do", "{"}
_OPENING = {"if", "case", "for", "while", "ifeq", "ifneq", "ifdef", "ifndef"}
_CLOSING = {"fi", "esac", "done", "endif"}
_INCLUDING = {"source", ".", "call", "include", "-include"}
_BEFORE_A_SCRIPT = re.compile(r"-\w*c|/c|-command|eval", re.IGNORECASE)
Statement = tuple[list[str], bool]
"""Its words, and whether it runs only if the one before has passed, or has failed."""


def trtexec_calls(text: str, origin: str) -> Iterator[list[str]]:
    """The flags of each. A variable stays in them unless its value there is certain."""
    statements = list(_statements(text, origin))
    times_set = Counter(match[1] for words, _ in statements for match in _assignments(words))
    touched = {name for words, _ in statements for name in _touched(words)}
    variables: dict[str, str] = {}
    branches = functions = 0
    calls: list[list[str]] = []
    for words, is_conditional in statements:
        if calls and re.match(r"--\w", words[0]):
            raise ConfigError(
                f"{origin}: {words[0]} stands apart from the trtexec command before it, which may not have got it. "
                "Join the two, or name the build's log."
            )
        branches += (words[0] in _OPENING) - (words[0] in _CLOSING)
        functions += words.count("{") - words.count("}")
        if words[0].lower() in _INCLUDING and "activate" not in words[-1].lower():
            variables.clear()  # That file may set any of them.
        for name, is_appended, value in (match.groups() for match in _assignments(words)):
            is_certain = not (branches or functions or is_conditional or name in touched)
            whole = f"${{{name}}}{value}" if is_appended else value
            variables[name] = _expanded(whole, variables) if is_certain else f"${name}"
        # A function sees what a variable holds when it is called.
        known = {name: value for name, value in variables.items() if not functions or times_set[name] == 1}
        yield from (calls := _calls([word for word in words if not _ASSIGNMENT.fullmatch(word)], known, origin))


def _calls(words: Sequence[str], variables: Mapping[str, str], origin: str) -> list[list[str]]:
    words = [part for word in words for part in _parts(word, variables)]
    if words[:1] in (["echo"], ["@echo"]):
        return []
    for place, word in enumerate(words):
        if PROGRAM.fullmatch(word) and (flags := words[place + 1 :]):
            return [flags]
        # As in `docker run ... bash -c "..."`. Any other program may add to a quoted command.
        if _BEFORE_A_SCRIPT.fullmatch(word) and "trtexec" in (script := " ".join(words[place + 1 :])):
            return list(trtexec_calls(script, origin))
    return []


def _parts(word: str, variables: Mapping[str, str]) -> list[str]:
    """A variable may hold several flags, and the program too. A space within a flag is part of a path."""
    text = _expanded(word, variables).strip()
    if not (VARIABLE.match(word) or word.startswith("--")):
        return [text] if text else []
    first, *flags = re.split(r"\s+(?=--\w|\$)", text)
    return [first, *flags] if first.startswith("--") else [*first.split(), *flags]


def _expanded(word: str, variables: Mapping[str, str]) -> str:
    return VARIABLE.sub(lambda match: variables.get(match[1] or match[2] or match[3], match[0]), word)


def _assignments(words: Sequence[str]) -> Iterator[re.Match[str]]:
    for word in (word for word in words if word.lower() not in _BEFORE_ASSIGNMENTS):
        if not (match := _ASSIGNMENT.fullmatch(word)):
            return
        yield match


def _touched(words: Sequence[str]) -> set[str]:
    """The variables that it may set in some other way, as `read FLAGS` and `net.engine: FLAGS += --fp16` do."""
    if words[0] in ("echo", "export"):
        return set()
    others = set(words) - {match[0] for match in _assignments(words)}
    return {re.split(r"[:?+]?=", word)[0] for word in others}


def _statements(text: str, origin: str) -> Iterator[Statement]:
    """Each up to a redirection."""
    for line in script_lines.as_shell(text):
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        try:
            tokens = list(lexer)
        except ValueError:
            if "trtexec" in line:
                raise ConfigError(f"{origin}: a quote is left open in `{line.strip()}`. Correct it.") from None
            continue
        words: list[str] = []
        is_redirected = is_conditional = False
        for token in (*tokens, ";"):
            if token and set(token) <= set("<>&") and set(token) != {"&"}:
                words, is_redirected = words[:-1] if words[-1:] in (["1"], ["2"]) else words, True
            elif token and set(token) <= set(";&|()"):
                if words:
                    yield words, is_conditional
                words, is_redirected, is_conditional = [], False, token in ("&&", "||")
            elif not is_redirected:
                words.append(token)
