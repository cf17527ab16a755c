"""Reading trtexec's calls out of a script for sh, cmd, PowerShell, make or Docker, without running it.

A variable has a value only if the script sets it once, on an unindented line of its own, above its first branch, loop
or function, and includes no other file. Any other variable stays in the call, for the caller to refuse.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from trtcheck.core import ConfigError

_PROGRAM = re.compile(r"[@+-]*((.*/)?(trtexec|tensorrt_rtx)(\.exe)?|\$\{?\w*trtexec\w*\}?)", re.IGNORECASE)
VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}|%(\w+)%|\$\{.*?\}|\$[@*<^]|%[%~]*\w+|!\w+!|\{\{|`")

_REWRITES = {
    "comments": (r"(?im)((^|[ \t])#|^[ \t]*(::|@?rem\b)).*", ""),
    "continued lines": (r"(?m)(\\|(?<= )[\^`]|(?<==\())[ \t]*\n", " "),
    "make's variables": (r"\$\((\w+)\)", r"${\1}"),
    "nested commands and a workflow's expressions": (
        r"\$\((?![^()\n]*trtexec\s)[^()\n]*\)|\$\{\{.*?\}\}|\$<",
        "${...}",
    ),
    "printed text": (r"""(?i)(?<![^\s@;"])echo ("[^"\n]*"|'[^'\n]*'|[^\n;&|"'])*""", ""),
    "redirections": (r""" [\d*&]?(>>?|<)&? *("[^"\n]*"|[^\s;&|()<>"']+)""", ""),
    "Windows paths": (r"\\(?=[\w.])", "/"),
}
_FOLDED_YAML = re.compile(r":[ \t]*>[-+]?[ \t]*(\n([ \t]+).*(?:\n\2.*)*)")
_ASSIGNMENT = re.compile(
    r"""(?:export |readonly |(?i:set) "?)?(\w+)[ \t]*:?=[ \t]*("[^"]*"|'[^']*'|[^\s"';&|()]*(?: +--[^\s";&|]+)*)"?\s*"""
)
_NAME = re.compile(r"(?<![-./])\b\w+\b(?![./])")
_BRANCH = re.compile(r"(?i)\b(if|ifn?eq|ifn?def|for|while|until|case|goto)\s|[{(&|]\s*$|\(\)|<<")
_INCLUDE = re.compile(r"(?im)(^|[;&|]|\bthen )[ \t]*(source|\.|call|-?include) (?!.*activate)")
_QUOTED_CALL = re.compile(r"(?i)(trtexec|tensorrt_rtx)\S*\s+(--|\$)")
_SHELL_OPTION = re.compile(r"(?i)-\w*c|/c|-command|eval")


def trtexec_calls(text: str, origin: str) -> Iterator[list[str]]:
    """Gives the words after the program, for each call."""
    follows_call = False
    for line in _expanded_lines(_as_shell(text)):
        for words in _statements(line, origin):
            if follows_call and (words[0].startswith("--") or VARIABLE.fullmatch(" ".join(words))):
                raise ConfigError(
                    f"{origin}: {words[0]} stands apart from the trtexec command before it, which may not have got it. "
                    "Join the two, or name the build's log."
                )
            calls = _calls(words, origin)
            follows_call = bool(calls)
            yield from calls


def _as_shell(text: str) -> str:
    if re.search(r"(?m)^FROM ", text):  # In a Dockerfile, a comment does not end a command.
        text = re.sub(r"(?m)^[ \t]*#.*\n", "", text)
    text = _FOLDED_YAML.sub(lambda match: ":\n" + match[1].replace("\n", " "), text)
    for pattern, replacement in _REWRITES.values():
        text = re.sub(pattern, replacement, text)
    return text


def _expanded_lines(text: str) -> Iterator[str]:
    """Puts in the values that are certain, and leaves out the lines that set them."""
    # However a script sets a variable, it has to spell the bare name.
    mentions = Counter(_NAME.findall(re.sub(r"\$\w+|\$\{\w+\}|%\w+%", "", text)))
    values: dict[str, str] = {}
    is_certain = not _INCLUDE.search(text)
    for written in text.splitlines():
        line = VARIABLE.sub(lambda use: values.get(use[1] or use[2] or use[3], use[0]), written)
        assignment = _ASSIGNMENT.fullmatch(line)
        if is_certain and assignment and mentions[assignment[1]] == 1:
            values[assignment[1]] = re.sub("[\"']", "", assignment[2])
        else:
            is_certain = is_certain and not _BRANCH.search(line)
            yield line


def _statements(line: str, origin: str) -> list[list[str]]:
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    try:
        groups = groupby(filter(None, lexer), key=lambda token: set(token) <= set(";&|)"))
        return [list(words) for is_separator, words in groups if not is_separator]
    except ValueError:
        if _QUOTED_CALL.search(line):
            raise ConfigError(
                f"{origin}: a quote is left open in `{line.strip()}`. Close it on that line, or name the build's log."
            ) from None
        return []


def _calls(words: Sequence[str], origin: str) -> list[list[str]]:
    for place, word in enumerate(words):
        before, after = words[:place], words[place + 1 :]
        is_call = after and _PROGRAM.fullmatch(word)
        if is_call and not any(earlier.endswith("=") for earlier in before):
            return [list(after)]
        if is_call or _QUOTED_CALL.search(word):
            if before and _SHELL_OPTION.fullmatch(before[-1]):
                return list(trtexec_calls(" ".join(words[place:]), origin))
            raise ConfigError(
                f"{origin} keeps a trtexec command in a variable or a string, where more may be added to it. "
                "Name the build's log."
            )
    return []
