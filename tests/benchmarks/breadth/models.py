"""Published models' configs, with fewer layers. Each keeps every kind of layer that it has."""

from dataclasses import replace

from support.architectures import NATIVE, QWEN_IDS, QWEN_MARKER
from support.checkpoint_writer import Architecture

SLIDING = "sliding_attention"
FULL = "full_attention"
DELTA = "linear_attention"
PREPROCESSOR = "preprocessor_config.json"
PROCESSOR = "processor_config.json"


def _sizes(hidden, inner, heads, layers, **others):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_attention_heads": heads}
    return sizes | {"num_hidden_layers": layers} | others


def _decoder(hidden, inner, heads, kv_heads, vocabulary, layers, **others):
    """`layers` is their number, or a list of their types."""
    if isinstance(layers, list):
        others["layer_types"] = layers
        layers = len(layers)
    others |= {"num_key_value_heads": kv_heads, "vocab_size": vocabulary}
    return _sizes(hidden, inner, heads, layers, max_position_embeddings=32_768, **others)


def _text_model(model_type, sizes):
    return Architecture({"model_type": model_type} | sizes, {})


def _with_tower(base, model_type, text, files, **config):
    """`base` has the model's special tokens."""
    traits = {"model_type": model_type, "text_config": text} | config
    return replace(base, traits=traits, text={}, sizes={}, files=files)


def _pictures(kind, **options):
    return {PREPROCESSOR: {"image_processor_type": f"{kind}ImageProcessor"} | options}


def _square(side):
    return {"height": side, "width": side}


def _qwen(model_type, text, sections, tower):
    is_qwen3 = model_type.startswith("qwen3")
    patch = 16 if is_qwen3 else 14
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}
    if is_qwen3:
        rope["mrope_interleaved"] = True
        tower = {"num_position_embeddings": 2304, "out_hidden_size": text["hidden_size"]} | tower
    if "linear_key_head_dim" in text:
        rope["partial_rotary_factor"] = 0.25
    pixels = {"shortest_edge": 56 * 56, "longest_edge": 1024 * 1024}
    return _with_tower(
        Architecture({}, {}, ids=QWEN_IDS, markers={"image": QWEN_MARKER}),
        model_type,
        text | {"rope_parameters": rope},
        _pictures("Qwen2VL", size=pixels, patch_size=patch, merge_size=2, temporal_patch_size=2),
        vision_config={"depth": 2, "num_heads": 16, "patch_size": patch} | tower,
    )


def _gemma4(text, vision, audio=None):
    pictures = {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 280}
    processor = {
        "image_processor": pictures | {"patch_size": 16},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    }
    heads = vision["num_attention_heads"]
    return _with_tower(
        NATIVE["gemma4 with shared KV"],
        "gemma4",
        text | {"head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0},
        {PROCESSOR: processor},
        vision_config=vision
        | {"num_key_value_heads": heads, "head_dim": vision["hidden_size"] // heads}
        | {"default_output_length": 280},
        audio_config=audio,
    )


def _llava(model_type, text, processor, **grid):
    sizes = {"size": {"shortest_edge": 336}, "crop_size": _square(336)}
    tokens = {"patch_size": 14, "num_additional_image_tokens": 1}
    return _with_tower(
        Architecture({}, {}, ids={"image_token_index": "<image>"}, markers={"image": "<image>"}),
        model_type,
        text,
        _pictures(processor, **sizes, **grid)
        | {PROCESSOR: tokens | {"vision_feature_select_strategy": "default"}},
        vision_config=_sizes(1024, 4096, 16, 2, image_size=336, patch_size=14)
        | {"model_type": "clip_vision_model"},
        vision_feature_layer=-1,  # With the published -2, engines differ in running the last layer.
        **grid,
    )


TINYLLAMA = _text_model("llama", _decoder(2048, 5632, 32, 4, 32_000, 6))
SMOLLM2 = _text_model("llama", _decoder(576, 1536, 9, 3, 49_152, 1))
QWEN3 = _text_model("qwen3", _decoder(1024, 3072, 16, 8, 151_936, 4, head_dim=128))
GEMMA3_270M = _text_model(
    "gemma3_text",
    _decoder(640, 2048, 4, 1, 262_144, [SLIDING, SLIDING, FULL], head_dim=256, sliding_window=512),
)
SMOLVLM = _with_tower(
    Architecture({}, {}, ids={"image_token_id": "<image>"}, markers={"image": "<image>"}),
    "idefics3",
    _decoder(576, 1536, 9, 3, 49_280, 8, model_type="llama"),
    _pictures("Idefics3", size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    | {PROCESSOR: {"image_seq_len": 64}},
    vision_config=_sizes(768, 3072, 12, 1, image_size=512, patch_size=16),
    scale_factor=4,
)
GEMMA3 = _with_tower(
    replace(NATIVE["gemma3"], tokens=tuple("\n" * n for n in range(1, 5))),  # vLLM looks these up.
    "gemma3",
    _decoder(2560, 10_240, 8, 4, 262_208, [SLIDING, FULL], head_dim=256, sliding_window=1024),
    _pictures("Gemma3", size=_square(896)) | {PROCESSOR: {"image_seq_length": 256}},
    vision_config=_sizes(1152, 4304, 16, 1, image_size=896, patch_size=14, vision_use_head=False),
    mm_tokens_per_image=256,
)
GEMMA4 = _gemma4(
    _decoder(1536, 6144, 8, 1, 262_144, [SLIDING, FULL] * 2, sliding_window=512)
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 256},
    _sizes(768, 3072, 12, 2, use_clipped_linears=True),
    {"hidden_size": 1024, "num_attention_heads": 8, "num_hidden_layers": 2},
)
GEMMA4_MOE = _gemma4(
    _decoder(2816, 2112, 16, 8, 262_144, [SLIDING, FULL], sliding_window=1024)
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
    | {"moe_intermediate_size": 704, "hidden_size_per_layer_input": 0}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
    | {"use_bidirectional_attention": "vision"},
    _sizes(1152, 4304, 16, 1, standardize=True),
)
MISTRAL3 = _with_tower(
    NATIVE["mistral3"],
    "mistral3",
    _decoder(5120, 32_768, 32, 8, 131_072, 1, head_dim=128)
    | {"model_type": "mistral", "sliding_window": None},
    _pictures("Pixtral", size={"longest_edge": 1540}, patch_size=14)
    | {PROCESSOR: {"patch_size": 14, "spatial_merge_size": 2}},
    vision_config=_sizes(1024, 4096, 16, 2, head_dim=64, image_size=1540, patch_size=14)
    | {"model_type": "pixtral", "hidden_act": "gelu"},
)
QWEN2_VL = _qwen(
    "qwen2_vl",
    _decoder(1536, 8960, 12, 2, 151_936, 2),
    [16, 24, 24],
    {"embed_dim": 1280, "hidden_size": 1536},
)
QWEN2_5_VL = _qwen(
    "qwen2_5_vl",
    _decoder(2048, 11_008, 16, 2, 151_936, 2),
    [16, 24, 24],
    {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 2048}
    | {"fullatt_block_indexes": [1]},
)
QWEN3_VL = _qwen(
    "qwen3_vl",
    _decoder(2560, 9728, 32, 8, 151_936, 2, head_dim=128),
    [24, 20, 20],
    {"hidden_size": 1024, "intermediate_size": 4096, "deepstack_visual_indexes": [0]},
)
QWEN3_VL_MOE = _qwen(
    "qwen3_vl_moe",
    _decoder(2048, 6144, 32, 4, 151_936, 1, head_dim=128)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"norm_topk_prob": True},
    [24, 20, 20],
    {"hidden_size": 1152, "intermediate_size": 4304, "deepstack_visual_indexes": [0]},
)
_DELTA_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
QWEN3_5 = _qwen(
    "qwen3_5",
    _decoder(1024, 3584, 8, 2, 248_320, [DELTA, DELTA, DELTA, FULL], **_DELTA_HEADS)
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    [11, 11, 10],
    {"hidden_size": 768, "intermediate_size": 3072, "num_heads": 12},
)
QWEN3_5_MOE = _qwen(
    "qwen3_5_moe",
    _decoder(2048, 512, 16, 2, 248_320, [DELTA, FULL], **_DELTA_HEADS)
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    | {"num_experts": 256, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    [11, 11, 10],
    {"hidden_size": 1152, "intermediate_size": 4304},
)
QWEN2_AUDIO = _with_tower(
    NATIVE["qwen2_audio"],
    "qwen2_audio",
    _decoder(4096, 11_008, 32, 32, 156_032, 1, model_type="qwen2"),
    NATIVE["qwen2_audio"].files,
    audio_config={"d_model": 1280, "encoder_ffn_dim": 5120, "encoder_attention_heads": 20}
    | {"encoder_layers": 2},
)
LLAVA = _llava("llava", _decoder(4096, 11_008, 32, 32, 32_064, 1, model_type="llama"), "CLIP")
LLAVA_NEXT = _llava(
    "llava_next",
    _decoder(4096, 14_336, 32, 8, 32_064, 1, model_type="mistral", sliding_window=None),
    "LlavaNext",
    image_grid_pinpoints=[[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]],
)
MLLAMA = _with_tower(
    Architecture({}, {}, ids={"image_token_index": "<|image|>"}, markers={"image": "<|image|>"}),
    "mllama",
    _decoder(4096, 14_336, 32, 8, 128_256, 2, cross_attention_layers=[1]),
    _pictures("Mllama", size=_square(560), max_image_tiles=4),
    vision_config={"hidden_size": 1280, "intermediate_size": 5120, "attention_heads": 16}
    | {"image_size": 560, "num_hidden_layers": 1, "num_global_layers": 1}
    | {"intermediate_layers_indices": [0] * 5, "vision_output_dim": 7680},
)
MPNET = _text_model(
    "mpnet", _sizes(768, 3072, 12, 2, vocab_size=30_527, max_position_embeddings=514)
)
XLM_ROBERTA = _text_model(
    "xlm-roberta",
    _sizes(768, 3072, 12, 2, vocab_size=250_002, max_position_embeddings=514)
    | {"position_embedding_type": "absolute", "type_vocab_size": 1},
)
QWEN3_EMBEDDING = _text_model("qwen3", _decoder(1024, 3072, 16, 8, 151_669, 2, head_dim=128))
