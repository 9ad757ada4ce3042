"""The architectures that are tested, each with its traits and tiny sizes."""

from support.checkpoint_writer import Architecture
from support.families import QWEN_TOKENS

WINDOW = 24
TEXT = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
# For a config whose M-RoPE sections need heads of 128.
WIDE_HEADS = TEXT | {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
PIXELS = {"size": {"shortest_edge": 56 * 56, "longest_edge": 140 * 140}, "patch_size": 14}
PIXELS |= {"min_pixels": 56 * 56, "max_pixels": 140 * 140}
QWEN_IDS = dict(zip(("vision_start", "vision_end", "image", "video"), QWEN_TOKENS, strict=True))
QWEN_IDS = {f"{name}_token_id": token for name, token in QWEN_IDS.items()}
QWEN_MARKER = "<|vision_start|><|image_pad|><|vision_end|>"


def decoder(model_type, traits=None, **sizes):
    return Architecture({"model_type": model_type} | (traits or {}), TEXT | sizes)


def _pictures(kind, **options):
    return {"preprocessor_config.json": {"image_processor_type": f"{kind}ImageProcessor"} | options}


def _gemma4(published, traits, text, vision, audio=None):
    layer_types = ["sliding_attention"] * 4 + ["full_attention"]
    named = {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>"}
    named |= {"audio": "<|audio|>", "boa": "<|audio>", "eoa": "<audio|>", "video": "<|video|>"}
    pictures = {
        "image_processor_type": "Gemma4ImageProcessor",
        "max_soft_tokens": 70,
        "patch_size": 4,
    }
    sound = {"feature_extractor_type": "Gemma4AudioFeatureExtractor", "feature_size": 16}
    return Architecture(
        {
            "model_type": "gemma4",
            "text_config": {"layer_types": layer_types * 2, "final_logit_softcapping": 3.0}
            | traits,
            "vision_config": vision,
        },
        TEXT | {"head_dim": 16, "global_head_dim": 32, "sliding_window": WINDOW} | text,
        published,
        {
            "vision_config": TOWER
            | {
                "num_key_value_heads": 2,
                "head_dim": 16,
                "patch_size": 4,
                "position_embedding_size": 256,
            },
            "audio_config": audio,
        },
        {f"{name}_token_id": token for name, token in named.items()},
        {"image": "<|image|>", "audio": "<|audio|>"},
        {f"{name}_token": token for name, token in named.items()},
        files={"processor_config.json": {"image_processor": pictures, "feature_extractor": sound}},
    )


NATIVE = {
    "mistral with a window": decoder("mistral", sliding_window=WINDOW),
    "gemma3_text": decoder(
        "gemma3_text",
        {"query_pre_attn_scalar": 10, "final_logit_softcapping": 3.0, "sliding_window_pattern": 2},
        head_dim=16,
        sliding_window=WINDOW,
    ),
    "gemma3": Architecture(
        {
            "model_type": "gemma3",
            "text_config": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
            "vision_config": {"vision_use_head": False},
        },
        TEXT | {"num_hidden_layers": 7, "head_dim": 16, "sliding_window": WINDOW},
        "google--gemma-3-4b-it",
        {"mm_tokens_per_image": 36, "vision_config": TOWER | {"image_size": 48, "patch_size": 4}},
        {"image_token_index": "<image_soft_token>"},
        {"image": "<start_of_image>"},
        {
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        },
        files=_pictures("Gemma3", size={"height": 48, "width": 48})
        | {"processor_config.json": {"image_seq_length": 36}},
    ),
    "gemma4 with shared KV": _gemma4(
        "google--gemma-4-E2B-it",
        {"use_double_wide_mlp": True, "vocab_size_per_layer_input": 0},
        {"num_hidden_layers": 10, "num_kv_shared_layers": 5, "hidden_size_per_layer_input": 8},
        {"use_clipped_linears": True},
        {
            "hidden_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "output_proj_dims": 24,
            "subsampling_conv_channels": [16, 4],
        },
    ),
    "gemma4 with experts": _gemma4(
        "google--gemma-4-26B-A4B",
        {
            "enable_moe_block": True,
            "attention_k_eq_v": True,
            "use_bidirectional_attention": "vision",
            "hidden_size_per_layer_input": 0,
        },
        {
            "num_hidden_layers": 6,
            "num_global_key_value_heads": 1,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 20,
        },
        {"standardize": True},
    ),
    "qwen3_5_moe": Architecture(
        {"model_type": "qwen3_5_moe", "text_config": {}, "vision_config": {"patch_size": 16}},
        TEXT
        | {"num_hidden_layers": 4, "num_experts": 5, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 20, "shared_expert_intermediate_size": 24}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"linear_key_head_dim": 12, "linear_value_head_dim": 20},
        "Qwen--Qwen3.5-35B-A3B",
        {
            "vision_config": {
                "depth": 2,
                "hidden_size": 32,
                "intermediate_size": 40,
                "num_heads": 2,
                "out_hidden_size": 48,
                "num_position_embeddings": 25,
            }
        },
        QWEN_IDS,
        {"image": QWEN_MARKER},
        files=_pictures("Qwen2VL", **PIXELS | {"patch_size": 16}),
    ),
    "qwen2_vl": Architecture(
        {
            "model_type": "qwen2_vl",
            "rope_scaling": {"type": "mrope", "mrope_section": [32, 16, 16]},
        },
        WIDE_HEADS,
        "Qwen--Qwen2-VL-2B-Instruct",
        {"vision_config": {"depth": 2, "embed_dim": 32, "num_heads": 2, "hidden_size": 256}},
        QWEN_IDS,
        {"image": QWEN_MARKER},
        files=_pictures("Qwen2VL", **PIXELS),
    ),
    "mistral3": Architecture(
        {
            "model_type": "mistral3",
            "text_config": {"model_type": "mistral", "sliding_window": None},
            "vision_config": {"model_type": "pixtral", "patch_size": 14, "hidden_act": "silu"},
        },
        TEXT | {"head_dim": 16},
        "mistralai--Mistral-Small-3.1-24B-Instruct-2503",
        {"vision_config": TOWER | {"head_dim": 16, "image_size": 140}},
        {"image_token_index": "[IMG]"},
        {"image": "[IMG]"},
        tokens=("[IMG_BREAK]", "[IMG_END]"),
        files=_pictures("Pixtral", size={"longest_edge": 140}, patch_size=14)
        | {"processor_config.json": {"patch_size": 14, "spatial_merge_size": 2}},
    ),
    "qwen2_audio": Architecture(
        {"model_type": "qwen2_audio", "text_config": {"model_type": "qwen2"}},
        TEXT,
        "Qwen--Qwen2-Audio-7B-Instruct",
        {
            "audio_config": {
                "d_model": 24,
                "encoder_layers": 2,
                "encoder_attention_heads": 2,
                "encoder_ffn_dim": 40,
            }
        },
        {"audio_token_index": "<|AUDIO|>"},
        {"audio": "<|audio_bos|><|AUDIO|><|audio_eos|>"},
        tokens=("<|audio_bos|>", "<|audio_eos|>"),
        files={
            "preprocessor_config.json": {
                "feature_extractor_type": "WhisperFeatureExtractor",
                "feature_size": 128,
            }
        },
    ),
}

_LLAMA4 = TEXT | {"num_hidden_layers": 4, "head_dim": 16, "intermediate_size_mlp": 40}
_LLAMA4 |= {"num_local_experts": 4, "attention_chunk_size": 32, "floor_scale": 8}
_LLAMA4_TOKENS = ("image", "image_start", "image_end", "tile_x_separator", "tile_y_separator")
TIER = {
    "gpt2": Architecture({"model_type": "gpt2"}, {"n_embd": 48, "n_layer": 2, "n_head": 4}),
    "internvl": Architecture(
        {"model_type": "internvl", "text_config": {"model_type": "qwen2"}},
        TEXT,
        "",
        {"vision_config": TOWER | {"image_size": 56, "patch_size": 7}, "image_seq_length": 16},
        {"image_token_id": "<IMG_CONTEXT>"},
        {"image": "<IMG_CONTEXT>"},
        {
            "start_image_token": "<img>",
            "end_image_token": "</img>",
            "context_image_token": "<IMG_CONTEXT>",
            "video_token": "<video>",
        },
        files=_pictures("GotOcr2", size={"height": 56, "width": 56}, max_patches=4)
        | {"processor_config.json": {"image_seq_length": 16}},
    ),
    "glm4v": Architecture(
        {"model_type": "glm4v", "partial_rotary_factor": 0.5},
        WIDE_HEADS,
        "zai-org--GLM-4.1V-9B-Thinking",
        {
            "vision_config": {
                "depth": 2,
                "hidden_size": 32,
                "intermediate_size": 40,
                "num_heads": 2,
                "out_hidden_size": 256,
            }
        },
        {"image_token_id": "<|image|>", "video_token_id": "<|video|>"}
        | {
            f"{kind}_{edge}_token_id": f"<|{word}_of_{kind}|>"
            for kind in ("image", "video")
            for edge, word in (("start", "begin"), ("end", "end"))
        },
        {"image": "<|begin_of_image|><|image|><|end_of_image|>"},
        files=_pictures("Glm4v", size={"shortest_edge": 56 * 56, "longest_edge": 200 * 200}),
    ),
    "paddleocr_vl": Architecture(
        {
            "model_type": "paddleocr_vl",
            "head_dim": 128,
            "rope_scaling": {"rope_type": "default", "mrope_section": [32, 16, 16]},
        },
        TEXT,
        "PaddlePaddle--PaddleOCR-VL",
        {"vision_config": TOWER},
        QWEN_IDS,
        {"image": QWEN_MARKER},
        {"image_token": "<|image_pad|>"},
        files=_pictures("PaddleOCRVL", **PIXELS),
    ),
    "llama4_text": Architecture({"model_type": "llama4_text"}, _LLAMA4),
    "llama4": Architecture(
        {"model_type": "llama4", "text_config": {}},
        _LLAMA4,
        "RedHatAI--Llama-4-Scout-17B-16E-Instruct-FP8-dynamic",
        {
            "vision_config": TOWER
            | {
                "image_size": 56,
                "intermediate_size": 128,
                "projector_input_dim": 24,
                "projector_output_dim": 24,
                "vision_output_dim": 24,
            }
        },
        {"image_token_index": "<|patch|>"},
        {"image": "<|image|>"},
        tokens=tuple(f"<|{name}|>" for name in _LLAMA4_TOKENS),
        files=_pictures("Llama4", size={"height": 56, "width": 56}, max_patches=4),
    ),
}

_EXPERTS = {"num_experts_per_tok": 2}
# The tier has no code for any of these.
UNFORESEEN = {
    "gemma2": decoder(
        "gemma2", {"attn_logit_softcapping": 0.5}, head_dim=16, sliding_window=WINDOW
    ),
    "gpt_oss": decoder(
        "gpt_oss", head_dim=16, sliding_window=WINDOW, num_local_experts=4, **_EXPERTS
    ),
    "mixtral": decoder("mixtral", num_local_experts=4),
    "deepseek_v3": decoder(
        "deepseek_v3",
        {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1} | _EXPERTS,
        num_key_value_heads=4,
        n_routed_experts=4,
        moe_intermediate_size=20,
        q_lora_rank=16,
        kv_lora_rank=16,
        v_head_dim=12,
        qk_rope_head_dim=8,
        qk_nope_head_dim=12,
    ),
    "cohere2": decoder("cohere2", num_hidden_layers=4, sliding_window=WINDOW),
    "granite": decoder("granite", {"logits_scaling": 0.5, "embedding_multiplier": 3.0}),
    "phi3": decoder("phi3"),
    "phi": decoder("phi", hidden_size=64),
    "olmo2": decoder("olmo2"),
    "opt": decoder("opt", ffn_dim=72, word_embed_proj_dim=32),
    "gpt_neox": decoder("gpt_neox", hidden_size=64, num_key_value_heads=4),
    "gpt_bigcode": Architecture(
        {"model_type": "gpt_bigcode"}, {"n_embd": 48, "n_layer": 2, "n_head": 4}
    ),
    "stablelm": decoder("stablelm", hidden_size=64),
    "starcoder2": decoder("starcoder2", sliding_window=WINDOW),
    "smollm3": decoder("smollm3", num_hidden_layers=4),
    "qwen2_moe": decoder(
        "qwen2_moe",
        num_experts=4,
        moe_intermediate_size=20,
        shared_expert_intermediate_size=24,
        **_EXPERTS,
    ),
    "glm4": decoder("glm4", head_dim=16),
    "llava with a SigLIP tower": Architecture(
        {
            "model_type": "llava",
            "text_config": {"model_type": "gemma"},
            "vision_config": {"model_type": "siglip_vision_model", "vision_use_head": False},
            "vision_feature_select_strategy": "full",
        },
        TEXT | {"head_dim": 16},
        "",
        {"vision_config": TOWER | {"image_size": 24, "patch_size": 4}},
        {"image_token_index": "<image>"},
        {"image": "<image>"},
        files=_pictures("Siglip", size={"height": 24, "width": 24})
        | {"processor_config.json": {"patch_size": 4, "vision_feature_select_strategy": "full"}},
    ),
    "llava_onevision": Architecture(
        {
            "model_type": "llava_onevision",
            "text_config": {"model_type": "qwen2"},
            "vision_config": {"model_type": "siglip_vision_model", "vision_use_head": False},
            "image_grid_pinpoints": [[24, 48], [48, 24], [48, 48]],
        },
        TEXT,
        "",
        {"vision_config": TOWER | {"image_size": 24, "patch_size": 6}},
        {"image_token_index": "<image>", "video_token_index": "<video>"},
        {"image": "<image>"},
        files=_pictures(
            "LlavaOnevision",
            size={"height": 24, "width": 24},
            image_grid_pinpoints=[[24, 48], [48, 24], [48, 48]],
        )
        | {
            "processor_config.json": {
                "num_image_tokens": 16,
                "vision_feature_select_strategy": "full",
            }
        },
    ),
}
ARCHITECTURES = NATIVE | TIER | UNFORESEEN
