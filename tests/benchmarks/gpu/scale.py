"""The sizes of the models and of the workloads. The defaults are Qwen2.5-VL-7B's."""

from dataclasses import dataclass, field

DECODER = {
    "vocab_size": 152_064,
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
TOWER = {
    "depth": 32,
    "hidden_size": 1280,
    "intermediate_size": 3420,
    "num_heads": 16,
    "fullatt_block_indexes": [7, 15, 23, 31],
}


@dataclass(frozen=True)
class Scale:
    decoder: dict = field(default_factory=lambda: DECODER)
    tower: dict = field(default_factory=lambda: TOWER)
    precision: str = "bfloat16"
    stand_in: bool = False  # Whether replicas run on tests/support/gpus.py.
    repeats: int = 3  # Of each timing, after one that warms up.
    product_side: int = 8192  # Of the square matrices whose product gives the arithmetic limit.

    streams: tuple = (1, 16, 64)
    contexts: tuple = (256, 8192)
    answer_tokens: int = 256
    group_size: int = 128  # Of int4 scales, and the side of an FP8 block.
    lora_rank: int = 16

    large_picture: tuple = (1920, 1080)
    large_pictures: int = 8  # Sent together, so that the gateway's decoding overlaps the tower.
    picture: tuple = (1024, 768)
    pictures: int = 4  # In each request of the goodput workload.
    picture_answer_tokens: int = 64
    encoders: int = 2
    kv_cache_mb: float = 20_000  # The same for both topologies.
    rates: tuple = (1, 2, 3, 4, 6, 8)  # Requests a second.
    seconds_a_rate: float = 15
    slo_first_token: float = 2
    slo_per_token: float = 0.05

    @property
    def head_dim(self):
        return self.decoder["hidden_size"] // self.decoder["num_attention_heads"]

    @property
    def context_length(self):
        return max(self.contexts) + self.answer_tokens + 64
