"""LoRA adapters with random weights, written by peft itself."""

import copy

import peft
import torch


def write_adapter(reference, folder, targets, seed=0, **options):
    """Returns a reference that computes with it."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 6, "target_modules": targets, "init_lora_weights": False} | options
    )
    lora_spans = copy.copy(reference)
    lora_spans.model = peft.get_peft_model(copy.deepcopy(reference.model), config).eval()
    lora_spans.model.save_pretrained(folder, save_embedding_layers=False)
    return lora_spans
