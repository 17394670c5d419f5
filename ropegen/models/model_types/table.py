"""The record of each model type.

`pytest -m sweep` checks them against transformers' and diffusers' own attention layers.
A wrapper such as llava has none: its text model's type decides.
"""

from ropegen.models.layers import SLIDING
from ropegen.models.model_types import quirks
from ropegen.models.model_types.record import Diffusion, LayerRule, ModelType

HALF = ModelType("half")
INTERLEAVED = ModelType("interleaved")
PARTIAL = HALF.but(width_key="partial_rotary_factor")
# Multi-head latent attention. DeepSeek's code reads either mscale key without the other.
MLA = INTERLEAVED.but(
    width_key="qk_rope_head_dim", scales_softmax=True, own_keys="mscale mscale_all_dim"
)
GLM_VISION = PARTIAL.but(axes="chunked", sections=(8, 12, 12))
TOWER = HALF.but(is_vision_tower=True, spec_changes=quirks.halves_as_axes)

IF_SLIDING = LayerRule("layer_types", lambda types, index, _: types[index] == SLIDING)
IF_SLIDING_OR_NONE_IS = LayerRule("layer_types", quirks.is_sliding_or_none_is)
IF_LISTED = LayerRule("no_rope_layers", lambda flags, index, _: flags[index])


def _if_key_is(key: str, wanted: object) -> LayerRule:
    return LayerRule(key, lambda value, *_: value == wanted)


# Each key lists the types that share a record.
_RECORDS = {
    """
        apertus apertus1p5_text arcee aria_text beam bitnet chameleon
        cohere_asr_v2_decoder csm csm_depth_decoder_model cwm deepseek_ocr2_text
        dia_decoder dia_encoder diffllama doge dory dots1 embedding_gemma2_text
        emu3_text_model esmc eurobert evolla exaone falcon_h1 flex_olmo gemma gemma2
        gemma3_text gemma3n_text gemma4_text gemma4_unified_text gpt_oss
        gradium_phonon_tts granite granite4_vision_text granite_docling_text granitemoe
        granitemoeshared higgs_audio_v2 hrm_text hy_v3 hyperclovax idefics internlm3
        iquestcoder jais2 jetmoe kyutai_speech_to_text lasr_encoder lfm2 lfm2_moe
        liquid_codec_decoder liquid_codec_encoder mimi minicpm5_moe ministral
        ministral3 mixtral molmo3_text moshi muse_glimmer_assistant olmo olmo2
        olmoe pocket_tts pocket_tts_audio_tokenizer qwen2_moe qwen3 qwen3_moe
        qwen3_omni_moe_talker_code_predictor seed_oss starcoder2 t5_gemma_module
        t5gemma2_decoder t5gemma2_text timesfm2_5 ultrabert unlimited_ocr_text
        vaultgemma voxtral_realtime_encoder voxtral_realtime_text
    """: HALF,
    """
        bamba diffusion_gemma_text glm4_moe glmasr_encoder laguna mellum minimax_m2
        nemotron param2moe persimmon phi phi3 phi4_multimodal qwen3_next recurrent_gemma
        sarvam_moe solar_open stablelm step3p5 zaya
    """: PARTIAL,
    """
        blt_global_transformer blt_local_decoder blt_local_encoder blt_patcher cohere
        ergo ernie4_5 ernie4_5_moe helium openai_privacy_filter pe_audio_encoder
    """: INTERLEAVED,
    "glm glm4 moonshine moonshine_streaming": PARTIAL.but(layout="interleaved"),
    "codegen gptj": INTERLEAVED.but(width_key="rotary_dim", fixed_base=10000.0),
    "roformer": INTERLEAVED.but(fixed_base=10000.0),
    # Types with keys or ways of their own.
    "dbrx": HALF.but(own_keys="rope_theta"),
    "gpt_neox gpt_neox_japanese": PARTIAL.but(
        own_keys="partial_rotary_factor rotary_pct"
    ),
    "gte new": HALF.but(
        reads="ntk", spec_changes=quirks.static_ntk, file_suffices=True
    ),
    "hunyuan_v1_dense hunyuan_v1_moe": HALF.but(reads="alpha attention_head_dim"),
    "jina_embeddings_v3": HALF.but(own_keys="rotary_emb_base"),
    "lfm3": HALF.but(
        own_keys="partial_rotary_factor", stops_slow_pairs=True, file_suffices=True
    ),
    "llama mistral qwen2": HALF.but(port_keys="rope_traditional"),
    "mimo_v2_flash": PARTIAL.but(
        default_share=0.334, own_keys="rope_theta swa_rope_theta partial_rotary_factor"
    ),
    "minimax": HALF.but(own_keys="rotary_dim"),
    "minimax_m3_vl_text": PARTIAL.but(own_keys="rotary_dim"),
    "modernbert modernbert-decoder": HALF.but(harmless_keys="position_embedding_type"),
    "molmo2_text": HALF.but(layer_changes=quirks.scales_listed_layers),
    "nanochat": HALF.but(spec_changes=quirks.turns_backwards),
    "nomic_bert": HALF.but(
        own_keys="rotary_emb_base rotary_emb_fraction rotary_emb_interleaved "
        "rotary_emb_scale_base rotary_scaling_factor"
    ),
    "olmo3": HALF.but(layer_changes=quirks.one_base_for_all_layers),
    "phimoe": HALF.but(
        reads="short_mscale long_mscale", spec_changes=quirks.longrope_alone
    ),
    # Types that transformers does not know.
    "hunyuan": HALF.but(reads="alpha", file_suffices=True),
    "qwen": ModelType().but(own_keys="rotary_emb_base rotary_pct use_dynamic_ntk"),
    "talkie": ModelType(spec_changes=quirks.turns_backwards),
    # Multi-head latent attention.
    "bailing_hybrid glm_moe_dsa hy_v4": MLA,
    "axk1 deepseek_v3 glm4_moe_lite mistral4 sarvam_mla youtu": MLA.but(
        reads="rope_interleave"
    ),
    "axk2 deepseek_v32": MLA.but(
        note="the sparse-attention indexer pairs its columns the other way; "
        "add it under another --name with --layout half"
    ),
    "deepseek_v2": MLA.but(file_keys=quirks.llama_without_mla),
    "deepseek_v4": MLA.but(
        scales_softmax=False,
        layer_changes=quirks.sizes_its_slice,
        table_of=lambda layer_type: "main" if layer_type == SLIDING else "compress",
        note="this model rotates the last columns of each head; pass that slice alone",
    ),
    "dots3_note_text": MLA.but(scales_softmax=False),
    "longcat_flash": MLA.but(depth_key="num_layers"),
    "minicpm3": MLA.but(layout="half"),
    # Types that leave RoPE out of some layers, or have a key that turns it off.
    "afmoe flint kolibri1_1 lara_mini": HALF.but(rotates=IF_SLIDING),
    "cohere2": INTERLEAVED.but(rotates=IF_SLIDING),
    "cohere2_moe": INTERLEAVED.but(
        rotates=LayerRule("layer_types", quirks.is_sliding_or_dense)
    ),
    "exaone4 exaone_moe": HALF.but(
        rotates=IF_SLIDING_OR_NONE_IS, file_keys=quirks.layers_from_letters
    ),
    "kolibri1": HALF.but(rotates=IF_SLIDING_OR_NONE_IS),
    "smollm3": HALF.but(rotates=IF_LISTED),
    "llama4_text": INTERLEAVED.but(rotates=IF_LISTED),
    "muse_glimmer_text muse_spark_text": HALF.but(
        rotates=IF_LISTED._replace(key="layer_rope_theta")
    ),
    "granite_swa granitemoe_swa": HALF.but(reads="layer_rope_theta"),
    "mllama_text_model": HALF.but(
        rotates=LayerRule("cross_attention_layers", lambda them, i, _: i not in them)
    ),
    "esm": HALF.but(
        rotates=_if_key_is("position_embedding_type", "rotary"),
        fixed_base="rope_theta",
        spec_changes=quirks.stored_frequencies,
    ),
    "falcon": HALF.but(rotates=LayerRule("alibi", lambda alibi, *_: not alibi)),
    "granitemoehybrid": HALF.but(rotates=_if_key_is("position_embedding_type", "rope")),
    "olmo_hybrid": HALF.but(
        rotates=LayerRule("rope_parameters", lambda table, *_: table["rope_theta"])
    ),
    "zamba2": HALF.but(rotates=_if_key_is("use_mem_rope", True)),
    # Their files can carry RoPE keys that their code never reads.
    """
        glm5_next_text inkling2_text jamba kimi_linear moshi_depth nemotron_h zamba
    """: ModelType(
        has_rope=False
    ),
    # M-RoPE.
    """
        paddleocr_vl_text qwen2_5_omni_talker qwen2_5_omni_text qwen2_5_vl_text
        qwen2_vl_text
    """: HALF.but(
        axes="chunked", sections=(16, 24, 24)
    ),
    "glm4v_moe_text glm_image_text": GLM_VISION,
    "glm4v_text glm_ocr_text": GLM_VISION.but(layout="interleaved"),
    """
        cohere_compass_text cosmos3_edge_text qwen3_omni_moe_talker_text
        qwen3_omni_moe_text qwen3_vl_moe_text qwen3_vl_text
    """: HALF.but(
        axes="interleaved", sections=(24, 20, 20)
    ),
    """
        qwen3_5_moe_text qwen3_5_text qwen4_exp_text qwen4_moe_text qwen4_text
    """: PARTIAL.but(
        axes="interleaved", sections=(11, 11, 10)
    ),
    "hy_v4_vl_text": MLA.but(axes="interleaved", sections=(24, 20, 20)),
    "neomme": PARTIAL.but(axes="alternating"),
    "hunyuan_vl_text": HALF.but(axes="other", reads="alpha"),
    "ernie4_5_vl_moe_text": INTERLEAVED.but(axes="other"),
    # Vision towers.
    """
        qwen2_5_vl_vision qwen2_5_omni_vision_encoder qwen3_vl_vision qwen3_5_vision
        qwen3_vl_moe_vision qwen3_omni_moe_vision_encoder qwen3_5_moe_vision
    """: TOWER,
    "qwen2_vl_vision": TOWER.but(file_keys=quirks.width_is_embed_dim),
    "pixtral": TOWER.but(
        file_keys=quirks.tower_or_unknown, spec_changes=quirks.deals_out_one_ladder
    ),
    # diffusers' transformers, by class.
    "FluxTransformer2DModel": INTERLEAVED.but(
        diffusion=Diffusion((16, 56, 56)), reads="axes_dims_rope"
    ),
    "Flux2Transformer2DModel": INTERLEAVED.but(
        diffusion=Diffusion((32, 32, 32, 32), 2000.0), reads="axes_dims_rope rope_theta"
    ),
    "HunyuanVideoTransformer3DModel": INTERLEAVED.but(
        diffusion=Diffusion((16, 56, 56), 256.0), reads="rope_axes_dim rope_theta"
    ),
    "QwenImageTransformer2DModel": INTERLEAVED.but(
        diffusion=Diffusion((16, 56, 56), max_len=4096),
        reads="axes_dims_rope",
        harmless_keys="use_layer3d_rope",
    ),
    "WanTransformer3DModel": INTERLEAVED.but(
        diffusion=Diffusion((), 10000.0, 1024, "rope_max_seq_len"),
        harmless_keys="rope_max_seq_len pos_embed_seq_len",
    ),
    "ZImageTransformer2DModel": INTERLEAVED.but(
        diffusion=Diffusion((32, 48, 48), 256.0, 1024, "axes_lens"),
        reads="axes_dims rope_theta",
        harmless_keys="axes_lens",
    ),
    # Rotations that no file can give as a variant.
    "clvp_encoder": ModelType(obstacle="rotates its values as well as q and k"),
    "mistral_large4_text": ModelType(obstacle="learns its frequencies as weights"),
    "neucodec xcodec2": ModelType(obstacle="rotates by head, not by position"),
    "qwen2_5_omni_dit": ModelType(obstacle="rotates its first head alone"),
    """
        dinov3_vit efficientloftr eomt_dinov3 lightglue llama4_vision_model sapiens2
        vjepa2
    """: ModelType(
        obstacle="rotates by image coordinates"
    ),
}

MODEL_TYPES = {name: r for names, r in _RECORDS.items() for name in names.split()}


def record_of(model_type: object) -> ModelType:
    """An unknown type has a record with no layout."""
    return MODEL_TYPES.get(str(model_type), ModelType())
