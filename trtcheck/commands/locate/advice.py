"""What `locate` prints of a cure: the nodes, the setting and the command."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from trtcheck.commands.build.making import Maker
from trtcheck.config import emit
from trtcheck.config.settings import CONFIG_NAME, Build, Target, table_name
from trtcheck.core.text import command, nearby


def how_to_apply(names: Sequence[str], owner: Target, maker: Maker, modelopt_python: Path | None) -> Iterator[str]:
    """`owner` is the engine as its folder's configuration has it."""
    build, header = owner.settings.build, f"[{table_name('engines', owner.table or owner.name, 'build')}]"
    lines = [emit.line([*dict.fromkeys((*build.keep_float32, *names))], "keep_float32")] if names else []
    if not (maker.recipe.source.half or build.convert):
        lines.append(emit.line("autocast", "convert"))
    config = nearby(owner.config or owner.folder / CONFIG_NAME)
    if build == Build():
        yield from (f"Add this to {config}:", "", header, *lines, "")
    else:
        yield from (f"In {config}, set this under {header}:", "", *lines, "")
    folders = (owner.folder.with_name(f"{owner.folder.name}-{number}") for number in itertools.count(2))
    words: list[str | Path] = ["--out", next(folder for folder in folders if not folder.exists())]
    words += ["--modelopt-python", modelopt_python] if modelopt_python else []
    yield f"Then: {command('trtcheck', 'build', owner.folder, *words)}"
