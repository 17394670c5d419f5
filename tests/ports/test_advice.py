"""Each command that a message advises is run as it is printed, and does what was said."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from serving import serving
from support import WINNING_CLI
from tiny_models import (
    GEMMA,
    LLAMA,
    PHI3,
    RIGHT,
    SIZES,
    YARN,
    resaved,
    save,
    save_adapter,
    with_tokenizer,
)

pytestmark = pytest.mark.slow

AWKWARD = "it's my $HOME"


@pytest.fixture(autouse=True)
def _commands_are_found(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")  # Spares the C++ compiler.


def shell(command, status=0, text=""):
    done = subprocess.run(
        command, shell=True, input=text, capture_output=True, text=True, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def advised(message):
    """The commands that stand on lines of their own."""
    return re.findall(r"(?m)^    ((?:ropegen|mlx_\w+\.\w+) .*)", message)


def quoted(message, start):
    return re.search(f"`({start}[^`]*)`", " ".join(message.split()))[1]


def generated(command):
    """The words that a model writes. mlx-vlm prints the prompt too."""
    text = shell(f"{command} --max-tokens 30 --temp 0").stdout
    words = re.findall(r"\bw\d+", text)
    assert len(words) > 20, text
    return words


@pytest.mark.parametrize("library", ["mlx_lm", "mlx_vlm"])
def test_the_three_ways_to_mend_a_model(library):
    pytest.importorskip(library)
    for name, keys in [(AWKWARD, resaved(LLAMA)), ("right", RIGHT)]:
        with_tokenizer(save(name, keys))

    def stock(folder):
        return generated(
            f"{library}.generate --model {shlex.quote(folder)} --prompt Hello"
        )

    audit = shell(f"ropegen audit {shlex.quote(AWKWARD)} --library {library}", 1)
    run, fix, in_place = advised(audit.stdout)
    right = stock("right")
    assert generated(run) == right != stock(AWKWARD)
    shell(fix)
    assert stock(shlex.split(fix)[-1]) == right
    shell(in_place)
    assert stock(AWKWARD) == right


def test_the_ways_to_mend_an_adapter_keep_the_fine_tune():
    for name, keys in [("base", resaved(LLAMA)), ("right", RIGHT)]:
        with_tokenizer(save(name, keys))
    save_adapter("tuned", "base")
    plain = "mlx_lm.generate --model right --prompt Hello"
    right = generated(f"{plain} --adapter-path tuned")
    run, fix = advised(shell("ropegen audit tuned --library mlx_lm", 1).stdout)
    (together,) = advised(shell(fix).stdout)
    assert generated(run) == generated(together) == right != generated(plain)


def test_an_adapter_trained_with_yarn_is_fused_with_it():
    with_tokenizer(save("base", RIGHT))
    for split in ("train", "valid"):
        Path(f"{split}.jsonl").write_text('{"text": "w3 w4 w5"}\n')
    options = "--train --data . --iters 1 --batch-size 1 --num-layers 1"
    shell(f"ropegen run --yarn 4 mlx_lm.lora --model base {options}")
    shell("ropegen run mlx_lm.fuse --model base --save-path fused")
    scaling = json.loads(Path("fused/config.json").read_text())["rope_scaling"]
    assert YARN.items() <= scaling.items()
    run, _ = advised(shell("ropegen audit adapters --library mlx_lm", 1).stdout)
    assert generated(run) == generated("mlx_lm.generate --model fused --prompt Hello")


def test_a_saved_model_that_no_key_can_mend_is_right_under_run():
    with_tokenizer(save("base", GEMMA))
    convert = "ropegen run --yarn 4 mlx_lm.convert --hf-path base --mlx-path saved"
    prefix = quoted(shell(convert).stderr, "ropegen run")
    program = "mlx_lm.generate --prompt Hello --model"
    right = generated(f"ropegen run --yarn 4 {program} base")
    assert (
        generated(f"{prefix} {program} saved") == right != generated(f"{program} saved")
    )


def test_a_refused_prompt_cache_is_made_again():
    prompt = " ".join(f"w{2 + number * 7 % 18}" for number in range(30))
    for name, keys in [(AWKWARD, resaved(LLAMA)), ("right", RIGHT)]:
        with_tokenizer(save(name, keys))
        words = ["--model", name, "--prompt-cache-file", f"{name}.safetensors"]
        shell(shlex.join(["mlx_lm.cache_prompt", *words, "--prompt", prompt]))
    use = "mlx_lm.generate --prompt Hello --prompt-cache-file"
    stale = f"ropegen run {use} {shlex.quote(AWKWARD)}.safetensors"
    (again,) = advised(shell(stale, 1).stderr)
    shell(again, text=prompt)
    assert generated(stale) == generated(f"{use} right.safetensors")


def test_the_length_that_is_named_gives_longropes_short_factors():
    short = PHI3["rope_scaling"] | {"long_factor": PHI3["rope_scaling"]["short_factor"]}
    for name, keys in [("model", PHI3), ("short", PHI3 | {"rope_scaling": short})]:
        with_tokenizer(save(name, keys))
    program = "mlx_lm.generate --prompt Hello --model"
    flag = re.search(
        r"--max-len \d+", shell(f"ropegen run {program} model -m 1").stderr
    )[0]
    got = generated(f"ropegen run {flag} {program} model")
    assert got == generated(f"{program} short") != generated(f"{program} model")


def test_an_embedding_model_is_served_with_its_rotation():
    pytest.importorskip("mlx_vlm.server")
    keys = SIZES | {"model_type": "qwen3", "architectures": ["Qwen3Model"]}
    right = keys | {"rope_theta": 500.0}
    with_tokenizer(save("right", right))
    with_tokenizer(save("model", resaved(keys), weights_of=right))
    run, *_ = advised(shell("ropegen audit model --library mlx_vlm", 1).stdout)
    vectors = []
    for command in (run, "mlx_vlm.server --embedding-model right"):
        words = shlex.split(command)
        with serving(*words) as post:
            reply = post("embeddings", model=words[-1], input="w3 w9 w4 w17 w5")
        vectors.append(reply["data"][0]["embedding"])
    np.testing.assert_allclose(*vectors, atol=1e-5)


def test_what_add_build_and_bench_advise():
    with_tokenizer(save("model", resaved(LLAMA)))
    add = quoted(shell("ropegen build", 2).stderr, "ropegen add")
    added = shell(add.replace("MODEL", "model")).stdout
    assert (
        "the base is 10000"
        in shell(f"{quoted(added, 'ropegen audit')} model", 1).stdout
    )
    shell(quoted(added, "ropegen build"))
    Path("generated/model.metal").unlink()
    shell(quoted(shell("ropegen build --check", 1).stderr, "ropegen build"))
    shell("ropegen build --check")
    timed = shell(f"{shlex.join(WINNING_CLI)} bench --model model --rounds 6").stdout
    assert "--fix" in shell(quoted(timed, "ropegen audit"), 1).stdout


@pytest.mark.network
def test_weights_are_downloaded_and_then_copied(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    fix = "ropegen audit EleutherAI/pythia-70m --library mlx_lm --fix fixed"
    shell(quoted(shell(fix, 2).stderr, "hf download"))
    shell(fix)
    assert mx.load("fixed/model.safetensors")
