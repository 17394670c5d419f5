"""What each model type's code does, where its `config.json` does not say.

Every entry is checked against transformers' own attention layers by
`pytest -m sweep`. A wrapper such as llava has none: its text model's type decides.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class RopeSwitch:
    """A key that can turn RoPE off."""

    key: str
    is_on: Callable[[Any], bool] = bool


@dataclass(frozen=True)
class Family:
    layout: Literal["half", "interleaved"] = "half"
    # The key that sets the rotated width; with none, the whole head rotates.
    # qk_rope_head_dim is a slice that the model splits off, so it is head_dim too.
    width_key: (
        Literal["partial_rotary_factor", "rotary_dim", "qk_rope_head_dim"] | None
    ) = None
    default_partial_factor: float | None = None
    # Whether `rope_interleave = false` selects the half layout.
    reads_rope_interleave: bool = False
    # Whether the values in `layer_rope_theta` are its layers' bases.
    reads_layer_rope_theta: bool = False
    # How M-RoPE's position axes share the pairs. No variant can express "other".
    axes: Literal["chunked", "interleaved", "alternating", "other"] | None = None
    default_sections: tuple[int, ...] = ()
    rope_switch: RopeSwitch | None = None
    # The base that the code uses, whatever the file says.
    fixed_base: float | None = None
    # Whether it turns by an image's rows and columns. `quirks.py` says how.
    is_vision_tower: bool = False
    note: str = ""


PARTIAL_HEAD: Literal["partial_rotary_factor"] = "partial_rotary_factor"
MLA_SLICE: Literal["qk_rope_head_dim"] = "qk_rope_head_dim"

QWEN_VISION_TOWERS = """
    qwen2_vl_vision qwen2_5_vl_vision qwen2_5_omni_vision_encoder qwen3_vl_vision
    qwen3_vl_moe_vision qwen3_omni_moe_vision_encoder qwen3_5_vision qwen3_5_moe_vision
"""

_TYPES = {
    Family(): """
        afmoe apertus apertus1p5_text arcee aria_text beam bitnet chameleon
        cohere_asr_v2_decoder csm csm_depth_decoder_model cwm dbrx deepseek_ocr2_text
        dia_decoder dia_encoder diffllama doge dory dots1 embedding_gemma2_text
        emu3_text_model esmc eurobert evolla exaone exaone4 exaone_moe falcon_h1
        flex_olmo flint gemma gemma2 gemma3_text gemma3n_text gemma4_text
        gemma4_unified_text gpt_oss gradium_phonon_tts granite granite4_vision_text
        granite_docling_text granitemoe granitemoeshared gte
        higgs_audio_v2 hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax
        idefics internlm3 iquestcoder jais2 jetmoe jina_embeddings_v3 kolibri1
        kolibri1_1 kyutai_speech_to_text lara_mini lasr_encoder lfm2 lfm2_moe lfm3
        liquid_codec_decoder liquid_codec_encoder llama mimi minicpm5_moe minimax
        ministral ministral3 mistral mixtral mllama_text_model modernbert
        modernbert-decoder molmo2_text molmo3_text moshi muse_glimmer_assistant
        muse_spark_text nanochat nomic_bert olmo olmo2 olmo3 olmoe phimoe pocket_tts
        pocket_tts_audio_tokenizer qwen2 qwen2_moe qwen3 qwen3_moe
        qwen3_omni_moe_talker_code_predictor seed_oss starcoder2 t5_gemma_module
        t5gemma2_decoder t5gemma2_text timesfm2_5 ultrabert unlimited_ocr_text
        vaultgemma voxtral_realtime_encoder voxtral_realtime_text
    """,
    Family(width_key=PARTIAL_HEAD): """
        diffusion_gemma_text glm4_moe glmasr_encoder gpt_neox gpt_neox_japanese laguna
        mellum minimax_m2 minimax_m3_vl_text nemotron param2moe persimmon phi phi3
        phi4_multimodal qwen3_next recurrent_gemma sarvam_moe solar_open stablelm
        step3p5 zaya
    """,
    Family(width_key=PARTIAL_HEAD, default_partial_factor=0.334): "mimo_v2_flash",
    Family("interleaved"): """
        blt_global_transformer blt_local_decoder blt_local_encoder blt_patcher cohere
        cohere2 cohere2_moe ergo ernie4_5 ernie4_5_moe helium openai_privacy_filter
        pe_audio_encoder
    """,
    Family("interleaved", PARTIAL_HEAD): "glm glm4 moonshine moonshine_streaming",
    Family("interleaved", "rotary_dim", fixed_base=10000.0): "codegen gptj",
    Family("interleaved", fixed_base=10000.0): "roformer",
    Family(reads_layer_rope_theta=True): "granite_swa granitemoe_swa",
    # Multi-head latent attention.
    Family("half", MLA_SLICE): "minicpm3",
    Family("interleaved", MLA_SLICE): """
        bailing_hybrid deepseek_v2 dots3_note_text glm_moe_dsa hy_v4 longcat_flash
    """,
    Family("interleaved", MLA_SLICE, reads_rope_interleave=True): """
        axk1 deepseek_v3 glm4_moe_lite mistral4 sarvam_mla youtu
    """,
    Family(
        "interleaved",
        MLA_SLICE,
        note="the sparse-attention indexer pairs its columns the other way; "
        "add it under another --name with --layout half",
    ): "axk2 deepseek_v32",
    Family(
        "interleaved",
        MLA_SLICE,
        note="this model rotates the last columns of each head; pass that slice alone",
    ): "deepseek_v4",
    # RoPE that a key can turn off.
    Family(rope_switch=RopeSwitch("alibi", lambda alibi: not alibi)): "falcon",
    Family(
        rope_switch=RopeSwitch("position_embedding_type", lambda kind: kind == "rotary")
    ): ("esm"),
    Family(
        rope_switch=RopeSwitch("position_embedding_type", lambda kind: kind == "rope")
    ): ("granitemoehybrid"),
    Family(rope_switch=RopeSwitch("use_mem_rope")): "zamba2",
    Family(rope_switch=RopeSwitch("no_rope_layers", any)): "smollm3",
    Family("interleaved", rope_switch=RopeSwitch("no_rope_layers", any)): "llama4_text",
    Family(rope_switch=RopeSwitch("layer_rope_theta", any)): "muse_glimmer_text",
    Family(
        width_key=PARTIAL_HEAD, rope_switch=RopeSwitch("attn_layer_indices")
    ): "bamba",
    Family(
        rope_switch=RopeSwitch(
            "rope_parameters", lambda keys: keys["rope_theta"] is not None
        )
    ): "olmo_hybrid",
    # M-RoPE.
    Family(axes="chunked", default_sections=(16, 24, 24)): """
        paddleocr_vl_text qwen2_5_omni_talker qwen2_5_omni_text qwen2_5_vl_text
        qwen2_vl_text
    """,
    Family(width_key=PARTIAL_HEAD, axes="chunked", default_sections=(8, 12, 12)): """
        glm4v_moe_text glm_image_text
    """,
    Family(
        "interleaved", PARTIAL_HEAD, axes="chunked", default_sections=(8, 12, 12)
    ): """
        glm4v_text glm_ocr_text
    """,
    Family(axes="interleaved", default_sections=(24, 20, 20)): """
        cohere_compass_text cosmos3_edge_text qwen3_omni_moe_talker_text
        qwen3_omni_moe_text qwen3_vl_moe_text qwen3_vl_text
    """,
    Family(
        width_key=PARTIAL_HEAD, axes="interleaved", default_sections=(11, 11, 10)
    ): """
        qwen3_5_moe_text qwen3_5_text qwen4_exp_text qwen4_moe_text qwen4_text
    """,
    Family(
        "interleaved", MLA_SLICE, axes="interleaved", default_sections=(24, 20, 20)
    ): ("hy_v4_vl_text"),
    Family(width_key=PARTIAL_HEAD, axes="alternating"): "neomme",
    Family(axes="other"): "hunyuan_vl_text",
    Family("interleaved", axes="other"): "ernie4_5_vl_moe_text",
    Family(is_vision_tower=True): f"pixtral {QWEN_VISION_TOWERS}",
}

FAMILIES = {name: family for family, names in _TYPES.items() for name in names.split()}

_IMAGE_ROPE = "rotates by image coordinates"

# Types with a rotation that a config.json cannot give as a variant, and why.
INEXPRESSIBLE = {
    "mistral_large4_text": "learns its frequencies, so they are in its weights",
    "clvp_encoder": "rotates its values as well as its queries and keys",
    "qwen2_5_omni_dit": "rotates its first head alone",
    **dict.fromkeys(["neucodec", "xcodec2"], "rotates by head, not by position"),
    **dict.fromkeys(
        [
            "dinov3_vit",
            "efficientloftr",
            "eomt_dinov3",
            "lightglue",
            "llama4_vision_model",
            "sapiens2",
            "vjepa2",
        ],
        _IMAGE_ROPE,
    ),
}

# Types whose files can carry RoPE keys that their code never reads.
WITHOUT_ROPE = {
    "glm5_next_text",
    "inkling2_text",
    "jamba",
    "kimi_linear",
    "moshi_depth",
    "nemotron_h",
    "zamba",
}
