"""Idefics3 and SmolVLM: a SigLIP tower over square tiles, in front of a Llama decoder."""

from triptych.runners.models.idefics3.processor import Idefics3Processor
from triptych.runners.models.llama.family import Llama


class Idefics3(Llama):
    prefix = "model.text_model"
    encoder_prefixes = ("model.vision_model.", "model.connector.")
    processor_class = Idefics3Processor
    processor: Idefics3Processor
    encoder_loader = "triptych.runners.models.idefics3.tower:SiglipVisionTower"
