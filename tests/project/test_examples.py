"""The examples, and the real models that this repository's variants are for."""

import importlib
import runpy

import mlx.core as mx
import numpy as np
import pytest

import generated
import ropegen

PROMPTS = [
    "The capital of France is",
    "Rivers",
    "One two three four five six seven eight",
]


def test_quick_start(capsys):
    runpy.run_module("examples.quick_start")
    assert float(capsys.readouterr().out.split()[-1]) < 1e-3


@pytest.mark.parametrize("name", ["qwen3_attention", "diffusion_attention"])
def test_a_block_gives_the_same_output_before_and_after(name):
    assert importlib.import_module(f"examples.{name}").largest_difference() < 1e-4


@pytest.mark.network
def test_a_protein_longer_than_max_len():
    from examples.esm2 import PROTEIN, Esm2, download, encode

    folder, vocabulary = download()
    tokens = encode((PROTEIN * 15)[:1064], 1050, vocabulary)
    modules = (ropegen.RotaryEmbedding, generated.esm2.RotaryEmbedding)
    generic, variant = (Esm2(folder, rotary)(tokens) for rotary in modules)
    assert tokens.shape[-1] > generated.esm2.MAX_LEN
    assert mx.abs(variant - generic).max() < 1e-3


@pytest.fixture(scope="module")
def esm2():
    """The folder, 1,000 residues, and their logits by the generic module and a variant."""
    from examples.esm2 import PROTEIN, Esm2, download, encode

    folder, vocabulary = download()
    tokens = encode((PROTEIN * 14)[:1000], 900, vocabulary)
    modules = (ropegen.RotaryEmbedding, generated.esm2.RotaryEmbedding)
    return (
        folder,
        tokens,
        [np.array(Esm2(folder, rotary)(tokens)) for rotary in modules],
    )


@pytest.mark.network
def test_esm2_gives_the_generic_modules_logits(esm2):
    generic, variant = esm2[2]
    print(f"variant against generic: {np.abs(variant - generic).max():.1e}")
    assert np.abs(variant - generic).max() < 1e-3


@pytest.mark.network
@pytest.mark.parametrize("variants", [[], ["esm2"]])
def test_esm2_is_patched(esm2, variants):
    from examples.esm2 import Esm2

    folder, tokens, (expected, _) = esm2
    model = Esm2(folder, ropegen.RotaryEmbedding)
    report = ropegen.patch(model, *(getattr(generated, name) for name in variants))
    assert np.abs(np.array(model(tokens)) - expected).max() < 1e-3
    assert (len(report.swapped), len(report.fused), report.pending) == (6, 6, set())


@pytest.mark.sweep
def test_esm2_gives_transformers_logits(esm2):
    import torch
    from transformers import EsmForMaskedLM

    folder, tokens, results = esm2
    with torch.no_grad():
        theirs = EsmForMaskedLM.from_pretrained(folder)(
            torch.tensor(tokens.tolist())
        ).logits
    differences = [np.abs(ours - theirs.numpy()).max() for ours in results]
    print(f"generic and variant against transformers: {differences}")
    assert max(differences) < 1e-3


@pytest.mark.network
@pytest.mark.parametrize(
    ("model_id", "name"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2"),
        ("EleutherAI/pythia-70m", "pythia_70m"),
    ],
)
def test_a_patched_model_gives_the_same_logits_and_text(model_id, name):
    import mlx_lm

    model, tokenizer = mlx_lm.load(model_id)
    model.set_dtype(mx.float32)
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]

    def behaviour():
        single = mlx_lm.generate(model, tokenizer, prompts[0], max_tokens=8)
        batch = mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=8).texts
        return np.array(model(mx.array([prompts[2] * 4]))), [single, *batch]

    expected, expected_texts = behaviour()
    report = ropegen.patch(model, getattr(generated, name))
    assert (len(report.swapped), report.skipped) == (len(model.layers), {})
    logits, texts = behaviour()
    print(f"{name}: {np.abs(logits - expected).max() / np.abs(expected).max():.1e}")
    assert np.abs(logits - expected).max() < 1e-4 * np.abs(expected).max()
    assert texts == expected_texts and all(texts)


@pytest.mark.network
def test_generation(capsys):
    from examples.smollm2_generate import main

    main()
    assert "Paris" in capsys.readouterr().out


@pytest.mark.network
def test_lora_lowers_the_loss():
    from examples.smollm2_lora import train

    first, *_, last = train(steps=3)
    assert last < first - 0.1
