"""On drawn files, `run` changes a model exactly where `audit` offers to correct it."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from judging import TOLERANCE, error, port_logits, save_reference
from tiny_models import DYNAMIC, SIZES, save

from ropegen.audit.report import report
from ropegen.audit.verdicts import Audit
from ropegen.errors import InputError
from ropegen.models.flags import Flags

SHORT = SIZES | {"max_position_embeddings": 64, "vocab_size": 100}
TYPES = [
    {"model_type": "llama"},
    {"model_type": "qwen2"},
    {"model_type": "gemma"},
    {
        "model_type": "gemma3_text",
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 16,
    },
    {"model_type": "phi", "partial_rotary_factor": 0.5, "tie_word_embeddings": False},
]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
BASES = st.sampled_from([500.0, 70.0])
SCALINGS = st.sampled_from(
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 2.0},
        DYNAMIC,
        YARN,
        YARN | {"attention_factor": 1.0},
    ]
)
STRAY = [
    {},
    {"rope_traditional": True},
    {"rope_interleaved": True},
    {"rope_global_base_freq": 300.0},
    {"rope_local_base_freq": 300.0},
    {"rotary_emb_base": 300.0},
    {"rotary_pct": 0.25},
]


@st.composite
def files(draw):
    """The keys of a model, and those with old, new, stale and stray position keys."""
    plain = SHORT | draw(st.sampled_from(TYPES))
    table = draw(SCALINGS) | {"rope_theta": draw(BASES)}
    if plain["model_type"] == "gemma3_text":
        local = {"rope_type": "default", "rope_theta": draw(BASES)}
        table = {"sliding_attention": local, "full_attention": table}
    keys = {"rope_theta": BASES, "rope_scaling": st.none() | SCALINGS}
    keys = draw(
        st.fixed_dictionaries({}, optional=keys | {"rope_parameters": st.just(table)})
    )
    return plain, plain | keys | draw(st.sampled_from(STRAY))


def drawn(count):
    options = {"suppress_health_check": list(HealthCheck), "deadline": None}
    return settings(max_examples=count, derandomize=True, database=None, **options)


def stock_and_run(enable, library, folder):
    for correct in (False, True):
        enable(correct=correct, fuse=False)
        yield port_logits(library, folder)


def is_correction_offered(keys, library):
    try:
        audit = Audit.of(keys, Flags(library=library))
    except InputError:
        return False
    is_offered = "    ropegen run" in report(audit, "model")
    assert audit.status == 1 or not is_offered
    return is_offered


@pytest.mark.parametrize("library", ["mlx_lm", "mlx_vlm"])
@drawn(40)
@given(file=files())
def test_run_changes_what_audit_reports(enable, library, file):
    pytest.importorskip(library)
    plain, keys = file
    with tempfile.TemporaryDirectory() as folder:
        model = save(Path(folder, "model"), keys, weights_of=plain)
        stock, run = stock_and_run(enable, library, model)
    is_changed = run is not None and (stock is None or (stock != run).any())
    assert is_changed == is_correction_offered(keys, library)


@pytest.mark.sweep
@pytest.mark.parametrize("library", ["mlx_lm", "mlx_vlm"])
@drawn(400)
@given(file=files())
def test_a_port_that_agrees_with_transformers_still_does(enable, library, file):
    pytest.importorskip("torch")
    _, keys = file
    # transformers loses the base when rope_scaling replaces its table. We carry it over.
    loses_the_base = (
        keys.get("rope_scaling")
        and "rope_parameters" in keys
        and "rope_theta" not in keys
    )
    with tempfile.TemporaryDirectory() as folder:
        reference = save_reference(keys, Path(folder))
        stock, run = (
            error(x, reference) for x in stock_and_run(enable, library, Path(folder))
        )
    assert run < TOLERANCE or stock > TOLERANCE or loses_the_base
