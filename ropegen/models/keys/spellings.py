"""The keys that bear on positions, in the spellings that models' files use."""

import re


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# Any key with one of these words is followed, or gets a note.
POSITION_WORD = re.compile(
    r"rotar|(?<![a-z])(m|xd|no|long)?rope(?!r)|rope(?![a-z])(?<!europe)|yarn|ntk|alibi"
    r"|theta|(?<![a-z])(nope|xpos|logn)(?![a-z])|position|mscale|inv_freq"
    r"|pos_?(emb|enc|scal|interp)|freq_(base|scale)|beta_(fast|slow)"
    r"|^axes_(dim|len)|(inter|extra)polat(e|ion)_factor"
    r"|^(scaling_(config|type)|llama_4_scaling|traditional)$"
    r"|^((scaling|low_freq|high_freq|short|long|attn|attention)_)?factor$",
    re.IGNORECASE,
)
ROPE_WORD = re.compile(r"rotary|(?<![a-z])m?rope", re.IGNORECASE)
# Keys that only count positions.
LENGTH_KEY = re.compile(r"^(max|num|n)_(\w+_)?pos")
# A key that names an addition to RoPE says nothing when it is false.
ADDITION_WORD = re.compile(r"mrope|xdrope|3d|2d|ntk|yarn|scal|dynamic|long")
# Keys and tables that belong to something other than the text model's attention.
OTHER_PART = re.compile(
    r"^(mm|vit|img|indexer|index|mtp)_|vision|visual|image|video|audio|speech|codec"
    r"|projector|perceiver|resampler|quantization|^(id2label|label2id|auto_map)$"
)

# Tables whose keys count as the model's own.
ATTENTION_TABLES = ("attn_config", "attention_config")
SCALING_TABLES = ("rope_scaling", "rope_parameters")
SCALING_KIND = ("type", "rope_type")
CONTEXT = "max_position_embeddings"
TRAINED_LENGTH = "original_max_position_embeddings"
SCALING_ALIASES = {"mrope": "default", "su": "longrope", "deepseek_yarn": "yarn"}
TOWER_ALIASES = {"axial": "default"}
# Mistral's params.json has a `yarn` table, with names of its own.
YARN_KEYS = {
    "beta": "beta_fast",
    "alpha": "beta_slow",
    "apply_scale": "apply_yarn_scaling",
}
# Files often have these in a table whose rope_type has no use for them.
USUAL_TUNING = {
    "beta_fast": 32,
    "beta_slow": 1,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "truncate": True,
    "mscale": 1,
    "mscale_all_dim": 1,
}
# Layers may override these in per_layer_config.
PER_LAYER_KEYS = ("head_dim", "qk_rope_head_dim", "hidden_size", "num_attention_heads")

BASE = _words("""
    rope_theta global_rope_theta rope_base rope_embedding_base rope_freq_base
    rope_freq_constant rope_global_base_freq rotary_base rotary_emb_base
    rotary_embedding_base rotary_theta theta
""")
# The base of the sliding-window layers.
LOCAL_BASE = _words("""
    local_rope_theta rope_base_local rope_local_base_freq rope_local_theta
    swa_rope_theta swa_rotary_base
""")
ROTATED_FRACTION = _words("""
    partial_rotary_factor rope_pct rotary_emb_fraction rotary_pct rotary_percent
    rotary_percentage
""")
ROTATED_COLUMNS = ("rotary_dim", "rope_dim", "rotary_emb_dim")
IS_INTERLEAVED = _words("""
    rope_interleave rope_interleaved rope_traditional rotary_emb_interleaved
    rotary_interleaved traditional
""")
IS_HALF = ("is_neox_style", "rope_is_neox_style")
# Keys that name the kind of position embedding, and the names that give a layout too.
EMBEDDING_KIND = _words("""
    pos_emb position_embedding_type position_embeddings_type positional_embedding_type
""")
KINDS_INTERLEAVE = {"rope_gptj": True, "rope_gpt_neox": False}
TURNS_ROPE_ON = _words("""
    rope rotary use_pos_enc use_rope use_rotary use_rotary_embedding
    use_rotary_embeddings use_rotary_pos_emb
""")
TURNS_ROPE_OFF = ("alibi", "use_alibi")
# M-RoPE's keys, which belong in the scaling table; and others that only announce it.
MROPE = ("mrope_section", "mrope_interleaved", "interleaved")
HAS_AXES = ("rope_3d", "use_mrope", "xdrope_section")
# The columns of each position axis, where each has a ladder of its own.
AXES_DIMS = ("axes_dim", "axes_dims", "axes_dims_rope", "rope_axes_dim")

# Other spellings of the keys that size the model, the best first.
SIZES = {
    "hidden_size": ("n_embd", "d_model", "dim", "model_dim"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "head_dim": ("attention_head_dim", "kv_channels", "head_size", "d_head"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    CONTEXT: _words("""
        n_positions max_seq_len max_sequence_length seq_length max_context_length
        context_length n_ctx model_max_length max_trained_positions
    """),
}

# Keys that leave the rotation as it is, and what to tell the user about each.
_REMARKS = {
    "picks the layers that rotate; use the variant in those alone": """
        global_nope no_rope_layer_interval no_rope_layers nope_layer_interval
        use_rope_layers
    """,
    "scales the queries by position; the variant leaves that to the model": """
        llama_4_scaling llama_4_scaling_beta use_logn_attn
    """,
    # These need no word: the columns that MLA does not rotate, the spacing of the
    # positions that callers pass, and keys that their own models never read.
    "": "qk_nope_head_dim position_id_per_seconds original_rope finetuned",
}
BESIDE_THE_ROTATION = {key: r for r, keys in _REMARKS.items() for key in keys.split()}


def bears_on_positions(key: str) -> bool:
    is_named = key in IS_HALF or POSITION_WORD.search(key)
    return bool(is_named) and not (OTHER_PART.search(key) or LENGTH_KEY.search(key))


def describes_attention(key: str) -> bool:
    return key in (*BASE, *SCALING_TABLES, *SIZES)
