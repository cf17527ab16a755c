"""Reading trtexec's calls out of a script for sh, cmd or PowerShell, without running it."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from trtcheck.core.errors import ConfigError

PROGRAM = re.compile(r"(.*/)?(trtexec|tensorrt_rtx)(\.exe)?|\$\{?\w*trtexec\w*\}?", re.IGNORECASE)
VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}|%(\w+)%|\$\{.*?\}|\$[@*]|`")
_ASSIGNMENT = re.compile(r"(\w+)(\+?)=(.*)", re.DOTALL)
_BEFORE_ASSIGNMENTS = {"export", "local", "readonly", "set", "then", "else", "do", "{"}
_OPENING, _CLOSING = {"if", "case", "for", "while"}, {"fi", "esac", "done"}
Statement = tuple[list[str], bool]
"""Its words, and whether it runs only if the one before has passed, or has failed."""


def trtexec_calls(text: str, origin: str) -> Iterator[list[str]]:
    """The flags of each. A variable stays in them unless its value there is certain."""
    statements = list(_statements(text, origin))
    times_set = Counter(match[1] for words, _ in statements for match in _assignments(words))
    variables: dict[str, str] = {}
    branches = functions = 0
    for words, is_conditional in statements:
        branches += (words[0] in _OPENING) - (words[0] in _CLOSING)
        functions += words.count("{") - words.count("}")
        for name, is_appended, value in (match.groups() for match in _assignments(words)):
            is_certain = not (branches or functions or is_conditional or is_appended)
            variables[name] = _expanded(value, variables) if is_certain else f"${name}"
        # A function sees what a variable holds when it is called.
        known = {name: value for name, value in variables.items() if not functions or times_set[name] == 1}
        rest = [_expanded(word, known) for word in words if not _ASSIGNMENT.fullmatch(word)]
        start = next((place for place, word in enumerate(rest) if PROGRAM.fullmatch(word)), None)
        if rest[:1] == ["echo"]:
            continue
        if start is None:  # It may be quoted, as after `docker run ... bash -c`.
            yield from (
                call for word in rest if re.search(r"trtexec\s+--", word) for call in trtexec_calls(word, origin)
            )
        elif flags := [flag for word in rest[start + 1 :] for flag in re.split(r"\s+(?=--\w)", word.strip()) if flag]:
            yield flags


def _expanded(word: str, variables: Mapping[str, str]) -> str:
    return VARIABLE.sub(lambda match: variables.get(match[1] or match[2] or match[3], match[0]), word)


def _assignments(words: Sequence[str]) -> Iterator[re.Match[str]]:
    for word in (word for word in words if word.lower() not in _BEFORE_ASSIGNMENTS):
        if not (match := _ASSIGNMENT.fullmatch(word)):
            return
        yield match


def _lines(text: str) -> list[str]:
    """Without comments, and joined where they go on. What a nested command prints becomes an unknown variable."""
    text = re.sub(r"(?im)^[ \t]*(#|::|@?rem\b).*$", "", text)
    text = re.sub(r"[\\^`][ \t]*\r?\n", " ", text)
    text = re.sub(r"\$\((?![^()\n]*trtexec\s)[^()\n]*\)|\$<", "${...}", text)
    return re.sub(r"\\(?=[\w.])", "/", text).splitlines()


def _statements(text: str, origin: str) -> Iterator[Statement]:
    """Each up to a redirection."""
    for line in _lines(text):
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
