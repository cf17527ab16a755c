"""trtexec's command, from logs and scripts as people keep them."""

import codecs
import dataclasses
import re
import textwrap
from pathlib import Path

import onnx
import pytest

from tests import models
from trtcheck.config.reading import read_config
from trtcheck.config.settings import Build, Settings, ShapeRange, Target
from trtcheck.config.trtexec import command_of
from trtcheck.core import TrtcheckError

RUNNING = "&&&& RUNNING TensorRT.trtexec [TensorRT v100300] # trtexec "
PASSED = RUNNING.replace("RUNNING", "PASSED")
FAILED = RUNNING.replace("RUNNING", "FAILED")
WORDS = ("--onnx=net.onnx", "--saveEngine=net.engine", "--fp16")
LINE = " ".join(WORDS)


@pytest.fixture
def read(tmp_path):
    def run(text, engine="net.engine", encoding="utf-8", shared=False):
        (path := tmp_path / "how").write_bytes(text.encode(encoding))
        settings = Settings(build=Build(trtexec=None if shared else str(path)))
        return command_of(Target("net", tmp_path / engine, tmp_path / "net.onnx", settings), path if shared else None)

    return run


def told(line):
    return command_of(Target("net", Path("net.engine"), settings=Settings(build=Build(trtexec=line))))


@pytest.mark.parametrize(
    "text",
    [
        f"{RUNNING}{LINE}\n[I] it's 100% done\n",
        f"2026-01-02T03:04:05Z {RUNNING}{LINE}\r\n",
        f"{PASSED}{LINE} --int8\n{PASSED}{LINE}\n",
        f"{RUNNING}{LINE}\n{PASSED}{LINE}\n{RUNNING}{LINE} --best\n",
        f"( cd x && trtexec {LINE})",
        f"OUT=$(trtexec {LINE})",
        f'docker run -v $(pwd):/w image bash -c "cd /w && trtexec {LINE}"',
        f"# too slow: \\\ntrtexec {LINE}\nREM trtexec {LINE} --int8",
        "A=net\nP=--fp16\nbuild() {\n trtexec --onnx=$A.onnx --saveEngine=$A.engine $P\n}\nbuild",
        f"{RUNNING}{LINE}\n{RUNNING}{LINE} --int8\n{RUNNING.replace('RUNNING', 'FAILED')}{LINE} --int8\n",
        f"{RUNNING}{LINE}\n{RUNNING}--loadEngine=net.engine --int8\n",
        f'#!/bin/sh\n# trtexec --int8\necho "it\'s trtexec --int8"\n/usr/bin/trtexec {LINE} 2>&1 | tee log  # --best\n',
        "trtexec \\\n  --onnx=net.onnx \\\r\n  --saveEngine=net.engine \\\n  --fp16 > log\n",
        "@echo off\r\nset NAME=net\r\nC:\\TensorRT\\bin\\trtexec.exe --onnx=%NAME%.onnx ^\r\n --saveEngine=net.engine --fp16\r\n",
        "& trtexec.exe --onnx=net.onnx `\n --saveEngine=net.engine --fp16\n",
        'export BIN=/opt/trtexec\nM=net\nFLAGS="--saveEngine=$M.engine --fp16"\ncd x && $BIN --onnx="${M}.onnx" $FLAGS\n',
        f'CUDA_VISIBLE_DEVICES=1 "$TRTEXEC" {LINE}',
        f"trtexec --onnx=other.onnx --saveEngine=other.engine --int8\ntrtexec {LINE}; trtexec --onnx=net.onnx --saveEngine=b.engine",
        f"FROM nvcr\nRUN trtexec {LINE}\n",
        "FROM nvcr\nRUN trtexec --onnx=net.onnx --saveEngine=net.engine \\\n  # half\n  --fp16\n",
        "steps:\n  - run: >-\n      trtexec --onnx=net.onnx --saveEngine=net.engine\n      --fp16\n  - run: ls --all\n",
        'A="--onnx=net.onnx --saveEngine=net.engine --fp16"\nsource venv/bin/activate\ntrtexec $A',
        'RUN="docker run image trtexec --onnx=net.onnx --saveEngine=net.engine"\n$RUN --fp16',
        "M = net\nF := --saveEngine=$(M).engine --fp16  # quick\nall: net.onnx\n\t@trtexec --onnx=net.onnx $(F)\n",
        f"if grep a: list; then\n\ttrtexec {LINE}\nfi",
        "trtexec --onnx=net.onnx > log --saveEngine=net.engine 2>&1 --fp16",
        f"trtexec {LINE} || trtexec {LINE}",
        f"trtexec --onnx=a.onnx --saveEngine=a.engine $MORE\ntrtexec {LINE}",
        'set -e\nP=--fp16\necho "P is $P"\nif true; then\n trtexec --onnx=net.onnx --saveEngine=net.engine $P\nfi',
        'set "P=--saveEngine=net.engine --fp16"\r\ntrtexec.exe --onnx=net.onnx %P%\r\n',
        f"{RUNNING}{LINE} --best\n{FAILED}{LINE} --best\n{RUNNING}{LINE}\n{PASSED}{LINE}\n",
        f"{RUNNING}--typo\n=== Model Options ===\n  --onnx=<file>\n{FAILED}--typo\n{RUNNING}{LINE}\n{PASSED}{LINE}\n",
        f"{RUNNING}{LINE}\n{RUNNING}--saveEngine=b\n[I] Precision: FP32\n[I] Precision: FP32+FP16\n{PASSED}{LINE}\n",
        f"\x1b[32m{PASSED}{LINE}\x1b[0m\n",
    ],
)
def test_the_command_is_found(read, text):
    assert read(text).words == WORDS


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig", "cp1252"])
def test_a_log_in_any_encoding(read, encoding):
    assert read(f"{RUNNING}{LINE}\r\n[I] caf\xe9\r\n", encoding=encoding).words == WORDS


def test_a_path_with_spaces_in_a_log_survives_being_written_out(read):
    command = read(f"{RUNNING}--onnx=/my models/net.onnx --optShapes='in:0':2x3 --fp16")
    assert command.values("--onnx") == ["/my models/net.onnx"] and told(command.line).words == command.words


def test_a_loop_over_models_builds_this_one(read):
    assert read("for m in a net; do\n trtexec --onnx=$m.onnx --saveEngine=$m.engine --fp16\ndone").precisions == {
        "fp16"
    }


def test_namesakes_are_told_apart_by_their_folders(read):
    text = "trtexec --saveEngine=r/a/1/model.plan --fp16\ntrtexec --saveEngine=r/b/1/model.plan --int8"
    assert read(text, engine="b/1/model.plan").precisions == {"int8"}


def test_a_shared_file_must_name_the_engine(read):
    assert read("trtexec --onnx=net.onnx --saveEngine=net_fp16.engine --fp16", shared=True) is None
    assert read("trtexec --onnx=seg_$M.onnx --saveEngine=$PLAN --int8", shared=True) is None
    assert read("net.engine: net.onnx\n\ttrtexec --onnx=$< --saveEngine=$@ --fp16", shared=True).precisions == {"fp16"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"trtexec {LINE} $MORE", "what $MORE stands for"),
        (f'trtexec {LINE} "$@"', "what $@ stands for"),
        (f"P=\nif [ -n x ]; then\n P=--int8\nfi\ntrtexec {LINE} $P", "what $P stands for"),
        (f"if x; then trtexec {LINE}; else trtexec {LINE} --int8; fi", "has 2 trtexec commands"),
        ("trtexec --saveEngine=a.engine\ntrtexec --saveEngine=b.engine", "none is called net.engine"),
        (f'P=--int8\n[ "$1" = x ] && P=\ntrtexec {LINE} $P', "what $P stands for"),
        (f"P=--int8\nbuild() {{\n trtexec {LINE} $P\n}}\nP=--bf16\nbuild", "what $P stands for"),
        (f"trtexec $(cat flags) {LINE}", "stands for"),
        (f"P=\n. ./precision.env\ntrtexec {LINE} $P", "what $P stands for"),
        (f"P=\nread P\ntrtexec {LINE} $P", "what $P stands for"),
        (f"P=\nall: P += --int8\nall:\n\ttrtexec {LINE} $(P)", "what ${P} stands for"),
        (f"P ?= --int8\nall:\n\ttrtexec {LINE} $(P)", "what ${P} stands for"),
        (f"P =\nifdef SMALL\nP = --int8\nendif\nall:\n\ttrtexec {LINE} $(P)", "what ${P} stands for"),
        ('A="--saveEngine=net.engine $MORE"\ntrtexec $A', "what $MORE stands for"),
        (f"trtexec {LINE} \\\n  # --best \\\n  --int8", "--int8 stands apart"),
        (f'subprocess.run("trtexec {LINE} "\n  "--int8", shell=True)', "in a variable or a string"),
        ("python build.py", "has no trtexec command"),
        ("trtexec --onnx='net.onnx", "a quote is left open"),
        ("", "is empty"),
        (f'A="{LINE}"\nA+=" --int8"\ntrtexec $A', "what $A stands for"),
        (f'A=({LINE})\ntrtexec "${{A[@]}}"', "what ${A[@]} stands for"),
        (f'A=(\n  trtexec {LINE}\n)\nA+=(--int8)\n"${{A[@]}}"', "in a variable or a string"),
        (f"A = trtexec {LINE}\nA += --int8\nall:\n\t$(A)", "in a variable or a string"),
        (f"F = {LINE}\nall:\n\ttrtexec $(F)\nF += --int8", "what ${F} stands for"),
        (f"P=\nsmall() {{\nP=--int8\n}}\nsmall\ntrtexec {LINE} $P", "what $P stands for"),
        (f"small() {{\nP=--int8\n}}\ntrtexec {LINE} $P", "what $P stands for"),
        (f"P=--int8\nunset P\ntrtexec {LINE} $P", "what $P stands for"),
        (f"P=\n: ${{P:=--int8}}\ntrtexec {LINE} $P", "what $P stands for"),
        (f"P=--int8 python export.py\ntrtexec {LINE} $P", "what $P stands for"),
        (f"trtexec {LINE} $P\nP=--int8", "what $P stands for"),
        (f"for p in int8 bf16; do trtexec {LINE} --$p; done", "what --$p stands for"),
        (f"steps:\n  - run: |\n      P=--int8\n  - run: trtexec {LINE} $P", "what $P stands for"),
        (f"steps:\n  - run: trtexec {LINE}\n      ${{{{ matrix.flags }}}}", "stands apart"),
        (f"trtexec {LINE} %1", "what %1 stands for"),
        (f"trtexec {LINE} @flags", "what @flags stands for"),
        ("trtexec --onnx=$(realpath $(dirname a) b)/net.onnx --fp16", "stands for"),
        (f"trtexec {LINE} || trtexec --onnx=net.onnx --saveEngine=net.engine", "has 2 trtexec commands"),
        (f"trtexec --onnx=net.onnx --saveEngine=$PLAN --int8 || trtexec {LINE}", "has 2 trtexec commands"),
        (f"trtexec --onnx=small.onnx --saveEngine=net.engine --int8 || trtexec {LINE}", "has 2 trtexec commands"),
        (f"trtexec $COMMON --int8 || trtexec {LINE}", "what $COMMON stands for"),
        (f"{RUNNING}{LINE}\n[E] Out of memory\n{FAILED}{LINE}\n", "has FAILED"),
        (f"{RUNNING}--onnx=net.onnx\n--fp16\n[I] Precision: FP32+FP16\n", "may be wrapped or cut off"),
        (f"{RUNNING}{LINE}\n[I] Precision: FP32+FP16\n{PASSED}{LINE} -\n", "may be wrapped or cut off"),
        (f"{RUNNING}--onnx=net.onnx\n[I] Precision: FP32+FP16\n", "says `Precision: FP32+FP16`"),
        (f"{RUNNING}{LINE}\n[I] Precision: FP32\n{PASSED}{LINE}\n", "says `Precision: FP32`"),
        (f"{PASSED}{LINE}\n{PASSED}--onnx=other.onnx --saveEngine=net.engine\n", "has 2 trtexec commands"),
        (f"{PASSED}{LINE}\n" + "\0".join(f"{PASSED}{LINE} --int8\n"), "mixes two encodings"),
    ],
)
def test_what_is_in_doubt_is_an_error(read, text, words):
    with pytest.raises(TrtcheckError) as error:
        read(text)
    assert words in str(error.value) and "how" in str(error.value)


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("--fp16", "fp16"),
        ("--best", "fp16 bf16 int8"),
        ("--bf16 --fp8", "bf16"),
        ("--fp16 --stronglyTyped", ""),
        ("--useDLACore=0", "fp16"),
        ("--useDLACore=1 --int8", "int8"),
        ("--useDLACore=-1", ""),
    ],
)
def test_precisions(line, names):
    assert told(line).precisions == set(names.split())


def test_profiles():
    def profiles(line):
        return [
            {name: dataclasses.astuple(range_) for name, range_ in entry.items()}
            for entry in told(line).profiles(["a:0", "b"])
        ]

    assert profiles("--shapes=b:2x3") == [{"b": ((2, 3),) * 3}] and profiles("--fp16") == []
    assert profiles("--optShapes=b:scalar --shapes=b:9") == [{"b": ((), (), ())}]
    assert profiles("--minShapes=*:1 --maxShapes=\\'a:0\\':5,*:7") == [
        {"a:0": ((1,), (5,), (5,)), "b": ((1,), (7,), (7,))}
    ]
    two = told("--profile=1 --optShapes=b:9 --profile=0 --minShapes=b:1 --optShapes=b:2 --maxShapes=b:3")
    assert two.profiles(["b"]) == ({"b": ShapeRange((1,), (3,), (2,))}, {"b": ShapeRange((9,), (9,), (9,))})
    with pytest.raises(TrtcheckError, match="takes no --optShapes=b:2,3"):
        profiles("--optShapes=b:2,3")


LONG = (*WORDS, "--minShapes=x:1x8", "--optShapes=x:4x8", "--maxShapes=x:16x8", "--builderOptimizationLevel=5")
LOG = [
    RUNNING + " ".join(LONG),
    "[01/02/2026-03:04:05] [I] === Model Options ===",
    "[01/02/2026-03:04:05] [I] Precision: FP32+FP16",
    "[01/02/2026-03:04:05] [I] LayerPrecisions: ",
    PASSED + " ".join(LONG),
    "The job is done.",
]
DECORATIONS = {
    "plain": "{line}",
    "GitHub Actions": "2026-01-02T03:04:0{number}.1234567Z {line}",
    "GitLab": "2026-01-02T03:04:0{number}.123456Z 01O \x1b[0K{line}\x1b[0;m",
    "Jenkins": "[2026-01-02T03:04:0{number}.123Z] {line}",
    "docker build": "#8 0.51{number} {line}",
    "colour": "\x1b[1;32m{line}\x1b[0m\x1b[K",
    "cursor": "\x1b[?25l\x1b[2K{line}\x1b(B\x1b[m\x1b[?25h",
}


def decorated(form):
    return [DECORATIONS[form].format(line=line, number=number) for number, line in enumerate(LOG)]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("form", DECORATIONS)
def test_a_log_reads_the_same_however_it_was_saved(read, form, encoding, newline):
    assert read("\ufeff" + newline.join(decorated(form)), encoding=encoding).words == LONG


@pytest.mark.parametrize("form", ["plain", "GitHub Actions", "docker build"])
def test_a_log_wrapped_at_any_column_is_read_whole(read, form):
    for width in range(60, 200):
        cut = [line[start : start + width] for line in decorated(form) for start in range(0, len(line), width)]
        by_words = [part for line in decorated(form) for part in textwrap.wrap(line, width, break_on_hyphens=False)]
        for lines in (cut, map(str.rstrip, cut), by_words):
            assert read("\n".join(lines)).words == LONG, width


def test_a_log_with_a_prefix_on_each_wrapped_part_is_refused(read):
    parts = [part for line in LOG for part in textwrap.wrap(line, 120, break_on_hyphens=False)]
    with pytest.raises(TrtcheckError, match="may be wrapped"):
        read("\n".join(f"#8 0.5{number} {part}" for number, part in enumerate(parts)))


@pytest.mark.parametrize(
    ("flags", "printed", "names"),
    [
        ("--best", "FP32+FP16+INT8", "fp16 bf16 int8"),
        ("--best", "FP32+FP16+BF16", "fp16 bf16 int8"),
        ("--useDLACore=0", "FP32", "fp16"),
        ("--fp16 --fp8 --precisionConstraints=obey", "FP32+FP16+FP8 (obey precision constraints)", "fp16"),
        ("--fp16 --stronglyTyped", "FP32 (Strongly Typed)", ""),
        ("--onnx=net.onnx", "Strongly Typed", ""),
    ],
)
def test_each_form_of_the_precision_line_agrees_with_its_command(read, flags, printed, names):
    assert read(f"{RUNNING}{flags}\n[I] Precision: {printed}\n{PASSED}{flags}\n").precisions == set(names.split())


def test_a_hash_within_a_word_starts_no_comment(read):
    assert read("trtexec --onnx=$m --saveEngine=${m##*/}.engine --fp16").precisions == {"fp16"}


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be")],
)
def test_a_configuration_as_windows_saves_it(tmp_path, mark, encoding):
    (path := tmp_path / "trtcheck.toml").write_bytes(mark + '[engines."é"]\r\nprecision = "fp16"\r\n'.encode(encoding))
    assert read_config(path).engines["é"].precision == "fp16"


@pytest.mark.parametrize(("flags", "row"), [("", "8 +trtexec's default"), ("--avgTiming=2", "2 +.*build.trtexec")])
def test_a_rebuild_averages_as_many_timings_as_trtexec(engines, configure, cli, flags, row):
    onnx.save(models.dense(), engines / "m.onnx")
    configure(f"engine = 'm.engine'\nbuild.trtexec = '--onnx=m.onnx --shapes=x:4x8 {flags}'")
    assert re.search(f"--avgTiming +{row}", cli("build", "engines", "--dry-run").text)


@pytest.fixture(params=["m.engine", "candidate.onnx"])
def named_log(request, engines, plan, configure):
    plan("m", models.dense(), models.ROWS)
    if request.param == "candidate.onnx":
        (engines / "m.engine").unlink()
        onnx.save(models.dense(), engines / request.param)

    def write(text, settings=""):
        if text:
            (engines / "build.log").write_text(text)
        configure(f"engine = '{request.param}'\nonnx = 'm.onnx'\nbuild.trtexec = 'build.log'\n{settings}")

    return write


@pytest.mark.parametrize(("text", "cause"), [(None, "does not exist"), ("trtexec --onnx=m.onnx $P", "stands for")])
def test_a_run_needs_the_log_unless_the_precision_is_set(named_log, check, text, cause):
    named_log(text)
    result = check("accuracy")
    assert result.outcome == "failed" and re.search(f"build.log.*{cause}.*set `precision`", result.message)
    named_log(text, "precision = 'fp16'")
    assert check("accuracy").outcome == "passed"


def test_pytest_is_red_without_the_log(plan, configure, run_pytest):
    plan("m", models.dense(), models.ROWS)
    configure("build.trtexec = 'build.log'")
    done = run_pytest("-k", "accuracy")
    assert done.code != 0 and re.search("build.log.*does not exist.*set `precision`", done.text)
