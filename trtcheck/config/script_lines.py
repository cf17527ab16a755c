"""The lines of a build script, a Makefile, a Dockerfile or a workflow, as sh would have them."""

import re
import shlex

_DOCKER_COMMENT = re.compile(r"(?m)^[ \t]*#.*\n")
_COMMENT = re.compile(r"(?im)^[ \t]*(#|::|@?rem\b).*$")
_FOLDED_YAML = re.compile(r":[ \t]*>[-+]?[ \t]*(\n([ \t]+).*(?:\n\2.*)*)")
_ARRAY = re.compile(r"(\w+\+?=)\(([^()]*)\)")
_MAKE_RULE = re.compile(r"(?m)^[\w./%$][\w./%${} -]*:[^;\n]*\n\t")
_MAKE_ASSIGNMENT = re.compile(r"(?:export +)?(\w+)[ \t]*([:?+]?)=[ \t]*([^#]*).*")


def as_shell(text: str) -> list[str]:
    """Without comments, and joined where they go on. What a nested command prints becomes an unknown variable."""
    if re.search(r"(?m)^FROM ", text):  # There a comment does not end a command.
        text = _DOCKER_COMMENT.sub("", text)
    text = re.sub(r"[\\^`][ \t]*\n", " ", _COMMENT.sub("", text))
    text = _FOLDED_YAML.sub(lambda match: ":\n" + match[1].replace("\n", " "), text)
    text = re.sub(r"\$\((\w+)\)", r"${\1}", text)
    text = re.sub(r"\$\((?![^()\n]*trtexec\s)[^()\n]*\)|\$<", "${...}", text)
    text = _ARRAY.sub(lambda match: match[1] + _quoted(re.sub(r"\s#.*", "", match[2])), text)
    lines = re.sub(r"\\(?=[\w.])", "/", text).splitlines()
    if not _MAKE_RULE.search(text):
        return lines
    # make reads all its variables before it runs a recipe.
    return [_from_make(line) for line in sorted(lines, key=lambda line: line.startswith("\t"))]


def _from_make(line: str) -> str:
    if not (match := _MAKE_ASSIGNMENT.fullmatch(line)):
        return line
    name, kind, value = match.groups()
    if kind == "?":  # A default, which the caller may have replaced.
        return f"{name}=${name}"
    return f"{name}+={_quoted(value)}" if kind == "+" else f"{name}={shlex.quote(value.strip())}"


def _quoted(words: str) -> str:
    """As one word, with a space to keep it from what it is added to."""
    return shlex.quote(" " + " ".join(re.sub("[\"']", "", words).split()))
