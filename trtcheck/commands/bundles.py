"""From the arguments of `replay` and `locate` to a bundle, its engine and its check."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path

from trtcheck.checks import registry
from trtcheck.commands import common
from trtcheck.config.discover import absolute
from trtcheck.config.profiles import ranges
from trtcheck.config.settings import Target
from trtcheck.core.errors import ConfigError
from trtcheck.harness.check import Check
from trtcheck.harness.kinds import Piece
from trtcheck.records.bundle import Bundle


def add_bundle(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=absolute, metavar="BUNDLE", help="a folder from failures/")
    parser.add_argument("--engine", type=absolute, metavar="FILE", help="default: the engine that failed")
    parser.add_argument("--onnx", type=absolute, metavar="FILE", help="default: the reference that it failed against")
    common.add_loading(parser)


def target_of(bundle: Bundle, args: argparse.Namespace) -> Target:
    if not args.engine and not Path(bundle.engine_path).exists():
        raise ConfigError(f"The bundle's engine {bundle.engine_path} is not here. Pass --engine FILE.")
    recorded = Path(bundle.onnx_path) if bundle.onnx_path and Path(bundle.onnx_path).exists() else None
    target = Target(
        name=bundle.engine,
        engine=args.engine or Path(bundle.engine_path),
        reference=args.onnx or recorded,
        settings=dataclasses.replace(bundle.settings, profiles=ranges(bundle.profiles)),
        folder=Path(bundle.engine_folder),
        is_piece=bundle.check == Piece.name,
    )
    return common.with_loading(target, args)


def check_of(bundle: Bundle, folder: Path) -> Check:
    if check := {Piece.name: Piece(), **registry()}.get(bundle.check):
        return check
    raise ConfigError(f"{folder}: its check {bundle.check!r} is not installed. Install the package that adds it.")
