"""`ropegen run` patches each model that a program loads, and changes no result."""

import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from serving import serving
from support import WINNING_CLI

from ropegen.cache import best_backend

RUN = [*WINNING_CLI, "run"]
STOCK = [sys.executable, "-m", "mlx_lm"]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

LOADS = """\
import json, os, threading
os.environ["HF_HUB_OFFLINE"] = "1"
from pathlib import Path
import mlx.core as mx, mlx.nn as nn
import huggingface_hub, mlx_lm.utils
from mlx_lm.models import gpt2, qwen3
assert huggingface_hub.constants.HF_HUB_OFFLINE  # Nothing was imported before us.
mlx_lm.utils.load_tokenizer = lambda *_, **__: None
mx.random.seed(0)

def save(name, family, **config):
    config |= {"model_type": name, "vocab_size": 20}
    model = family.Model(family.ModelArgs.from_dict(config))
    Path(name).mkdir(exist_ok=True)
    Path(name, "config.json").write_text(json.dumps(config))
    model.save_weights(f"{name}/model.safetensors")
    return model

def show(model):
    logits = model(mx.arange(6)[None])[0, -1]
    print(*logits.tolist(), *mx.random.normal([2]).tolist())

own = save(
    "qwen3", qwen3, hidden_size=32, intermediate_size=8, num_hidden_layers=2, head_dim=16,
    num_attention_heads=2, num_key_value_heads=1, rms_norm_eps=1e-5, rope_theta=500.0,
    max_position_embeddings=64, tie_word_embeddings=True,
)
save(
    "gpt2", gpt2, n_ctx=8, n_embd=8, n_head=1, n_layer=1, n_positions=8,
    layer_norm_epsilon=1e-5,
)
lora = {"rank": 2, "scale": 9.0, "dropout": 0.0}
Path("adapter_config.json").write_text(json.dumps({"num_layers": 1, "lora_parameters": lora}))
delta = {"model.layers.1.self_attn.q_proj.lora_b": mx.ones((2, 32))}
mx.save_safetensors("adapters.safetensors", delta)

show(mlx_lm.load("qwen3", adapter_path=".")[0])
loaded = []
thread = threading.Thread(target=lambda: loaded.extend(mlx_lm.load("qwen3")))
thread.start()
thread.join()
show(loaded[0].load_weights("qwen3/model.safetensors"))
show(own.load_weights("qwen3/model.safetensors"))
nn.Linear(2, 2).load_weights([], strict=False)
mlx_lm.utils.load_model(Path("gpt2"), strict=False)
"""


def finish(*command):
    """The standard output, and ropegen's lines on standard error."""
    done = subprocess.run(
        command, capture_output=True, text=True, check=False, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout, our_lines(done.stderr)


def our_lines(text):
    return re.findall(r"ropegen: (.*)", text)


def fused(blocks):
    return f"fused {blocks} of {blocks} attention blocks ({best_backend()})"


def test_each_model_gets_one_line_however_it_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")  # Spares the C++ compiler.
    (tmp_path / "loads.py").write_text(LOADS)
    _, lines = finish(*RUN, "loads.py")
    own = f"{fused(2)}; the model was not compared with its config.json"
    assert lines == [
        own,
        fused(2),
        fused(2),
        "running the stock model: it holds no RoPE module",
    ]


def test_a_scripts_own_secrets_module_is_its_own_and_not_ours(tmp_path):
    (tmp_path / "secrets.py").write_text("print('imported')\nKEY = 7")
    script = "import mlx.nn as nn; nn.Linear(2, 2).eval(); print('filled')\n"
    (tmp_path / "main.py").write_text(script + "import secrets; print(secrets.KEY)")
    output, lines = finish(sys.executable, "-m", "ropegen", "run", "main.py")
    assert output.split() == ["filled", "imported", "7"]
    assert lines[0].startswith("patched nothing")


@pytest.mark.slow
def test_results_and_random_numbers_are_stocks_patched_or_not(tmp_path, monkeypatch):
    (tmp_path / "loads.py").write_text(LOADS)
    stock, patched = (finish(*c, "loads.py")[0] for c in ([sys.executable], RUN))
    assert np.loadtxt(stock.splitlines()).shape == (3, 22)
    np.testing.assert_allclose(
        np.loadtxt(patched.splitlines()), np.loadtxt(stock.splitlines()), atol=1e-4
    )
    monkeypatch.setenv("ROPEGEN_CACHE", "loads.py")
    output, lines = finish(*RUN, "loads.py")
    assert re.match(r"running the stock model: .*cannot write the cache", lines[0])
    assert output == stock


def saved(name, folder):
    """In float32: bfloat16 logits often tie, and then rounding chooses the token."""
    model, tokenizer, config = mlx_lm.load(name, return_config=True)
    model.set_dtype(mx.float32)
    mlx_lm.utils.save(folder, name, model, tokenizer, config)
    yield str(folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    yield from saved(SMOLLM2, tmp_path_factory.mktemp("smollm2"))


@pytest.fixture(scope="module")
def pythia(tmp_path_factory):
    yield from saved("EleutherAI/pythia-70m", tmp_path_factory.mktemp("pythia"))


@pytest.fixture(params=["smollm2", "pythia"])
def folders(request, tmp_path):
    """A model as it is published, and with its config.json as transformers 5 saves it."""
    from transformers import AutoConfig

    published, resaved = request.getfixturevalue(request.param), tmp_path / "resaved"
    AutoConfig.from_pretrained(published).save_pretrained(resaved)
    for file in Path(published).iterdir():
        if file.name != "config.json":
            (resaved / file.name).symlink_to(file)
    return published, str(resaved)


def is_corrected_and_fused(lines):
    pattern = (
        r"(corrected the base|gave mlx-lm the position keys).*; fused (\d+) of \2 .*"
    )
    return len(lines) == 1 and re.fullmatch(pattern, lines[0])


@pytest.mark.network
def test_generate_gives_stocks_text(smollm2):
    """The draft model, as it was downloaded, is patched too."""
    options = ["--model", smollm2, "--prompt", "The capital of France is", "-m", "12"]
    options += ["--ignore-chat-template", "--verbose", "F", "--draft-model", SMOLLM2]
    text, lines = finish(*RUN, "mlx_lm.generate", *options)
    assert lines == [fused(30)] * 2
    assert "Paris" in text and text == finish(*STOCK, "generate", *options)[0]


@pytest.mark.network
def test_mlx_vlm_generate_gives_stocks_text(smollm2):
    pytest.importorskip("mlx_vlm")
    options = ["--model", smollm2, "--prompt", "The capital of France?"]
    options += ["--max-tokens", "8", "--temperature", "0", "--no-verbose"]
    text, lines = finish(*RUN, "mlx_vlm.generate", *options)
    assert lines == [fused(30)]
    stock = finish(sys.executable, "-m", "mlx_vlm", "generate", *options)[0]
    assert "Paris" in text and text == stock


@pytest.mark.network
def test_the_server_gives_the_published_models_text_concurrently(tmp_path, folders):
    prompts = ["The capital of France is", "1, 2, 3, 4, 5,", "Once upon a"]
    texts = []
    commands = [*STOCK, "server"], [*RUN, "mlx_lm.server"]
    for command, folder in zip(commands, folders, strict=True):
        with (
            serving(*command, "--model", folder) as post,
            ThreadPoolExecutor(3) as clients,
        ):
            greedy = {"max_tokens": 6, "temperature": 0}
            replies = [
                clients.submit(post, "completions", prompt=p, **greedy) for p in prompts
            ]
            texts.append([reply.result()["choices"][0]["text"] for reply in replies])
    assert is_corrected_and_fused(our_lines((tmp_path / "log").read_text()))
    assert "6" in texts[0][1] and texts[1] == texts[0]


@pytest.mark.network
def test_lora_gives_the_published_models_losses_and_fuses(tmp_path, folders):
    for split in ("train", "valid"):
        (tmp_path / f"{split}.jsonl").write_text(
            '{"text": "The tide turns at noon."}\n'
        )
    published, resaved = (["--model", folder] for folder in folders)
    options = ["--train", "--data", ".", "--iters", "3"]
    options += ["--batch-size", "1", "--num-layers", "2", "--steps-per-report", "1"]
    options += ["--learning-rate", "1e-4", "--max-seq-length", "8"]
    output, lines = finish(*RUN, "mlx_lm.lora", *resaved, *options)
    got, expected = (
        [float(loss) for loss in re.findall(r"\d+\.\d{3}(?![\d%M])", text)]
        for text in (output, finish(*STOCK, "lora", *published, *options)[0])
    )
    assert is_corrected_and_fused(lines)
    assert len(expected) == 5 and expected[-1] < expected[0] - 0.1
    assert got == pytest.approx(expected, abs=0.01)
    finish(*RUN, "mlx_lm.fuse", *resaved, "--save-path", "fused")
    finish(*WINNING_CLI, "audit", "fused", "--library", "mlx_lm")
    shutil.rmtree("fused")


@pytest.mark.network
@pytest.mark.parametrize("library", ["mlx_lm", "mlx_vlm"])
def test_convert_saves_the_added_keys(library, folders):
    pytest.importorskip(library)
    finish(
        *RUN, f"{library}.convert", "--hf-path", folders[1], "--mlx-path", "converted"
    )
    finish(*WINNING_CLI, "audit", "converted", "--library", library)
    shutil.rmtree("converted")
