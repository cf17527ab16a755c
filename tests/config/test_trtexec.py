"""trtexec's command, from logs and scripts as people keep them."""

import dataclasses
from pathlib import Path

import pytest

from trtcheck.config.settings import Build, Settings, ShapeRange, Target
from trtcheck.config.trtexec import command_of
from trtcheck.core.errors import TrtcheckError

RUNNING = "&&&& RUNNING TensorRT.trtexec [TensorRT v100300] # trtexec "
PASSED = RUNNING.replace("RUNNING", "PASSED")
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
        "A=net P=--fp16\nbuild() {\n trtexec --onnx=$A.onnx --saveEngine=$A.engine $P\n}\nbuild",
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
        'A="--onnx=net.onnx --saveEngine=net.engine"\nA+=" --fp16"\nsource venv/bin/activate\ntrtexec $A',
        'A=(\n  --onnx="net.onnx"  # it\'s new\n  --saveEngine=net.engine\n)\nA+=(--fp16)\ntrtexec "${A[@]}"',
        'RUN="docker run image trtexec --onnx=net.onnx --saveEngine=net.engine"\n$RUN --fp16',
        "M = net\nF := --saveEngine=$(M).engine\nall: net.onnx\n\t@trtexec --onnx=net.onnx $(F)\nF += --fp16  # quick\n",
        f"if grep a: list; then\n\ttrtexec {LINE}\nfi",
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
        (f"P=\nall: P += --int8\nall:\n\ttrtexec {LINE} $(P)", "what $P stands for"),
        (f"P ?= --int8\nall:\n\ttrtexec {LINE} $(P)", "what $P stands for"),
        (f"P =\nifdef SMALL\nP = --int8\nendif\nall:\n\ttrtexec {LINE} $(P)", "what $P stands for"),
        ('A="--saveEngine=net.engine $MORE"\ntrtexec $A', "what $MORE stands for"),
        (f"trtexec {LINE} \\\n  # --best \\\n  --int8", "--int8 stands apart"),
        (f'subprocess.run("trtexec {LINE} "\n  "--int8", shell=True)', "has no trtexec command"),
        ("python build.py", "has no trtexec command"),
        ("trtexec --onnx='net.onnx", "a quote is left open"),
        ("", "is empty"),
    ],
)
def test_what_is_in_doubt_is_an_error(read, text, words):
    with pytest.raises(TrtcheckError) as error:
        read(text)
    assert words in str(error.value) and "how" in str(error.value)


@pytest.mark.parametrize(
    ("line", "names"),
    [("--fp16", "fp16"), ("--best", "fp16 int8"), ("--bf16 --fp8", "bf16"), ("--fp16 --stronglyTyped", "")],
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
