"""transformers in float32, as the reference. A conversation is a list of (role, parts)."""

import torch
import transformers


class Reference:
    def __init__(self, model):
        self.sees = hasattr(transformers.AutoConfig.from_pretrained(model), "vision_config")
        kind = "AutoModelForImageTextToText" if self.sees else "AutoModelForCausalLM"
        self.model = getattr(transformers, kind).from_pretrained(model, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        if self.sees:
            self.processor = transformers.Idefics3Processor.from_pretrained(model, backend="pil")

    def inputs(self, turns, low=False, **processing):
        if not self.sees:
            messages = [{"role": role, "content": "\n".join(parts)} for role, parts in turns]
            return self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
            )
        messages = [{"role": role, "content": [*map(_part, parts)]} for role, parts in turns]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        images = [part for _, parts in turns for part in parts if not isinstance(part, str)]
        return self.processor(
            text=text,
            images=images or None,
            do_image_splitting=not low,
            return_tensors="pt",
            **processing,
        )

    def greedy(self, turns, tokens, low=False, processing=None, **options):
        """The prompt's length, the new tokens, and the log probabilities at each of them."""
        inputs = self.inputs(turns, low, **processing or {})
        out = self.model.generate(
            **inputs,
            max_new_tokens=tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        length = inputs["input_ids"].shape[1]
        return length, out.sequences[0, length:].tolist(), torch.cat(out.logits).log_softmax(-1)


def _part(part):
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}


def assert_matches(response, expected, tolerance=2e-3):
    length, tokens, logprobs = expected
    [choice] = response.choices
    assert (response.usage.prompt_tokens, list(choice.token_ids)) == (length, tokens)
    for token, row in zip(choice.logprobs, logprobs, strict=True):
        for entry in (token.chosen, *token.top):
            assert abs(entry.logprob - row[entry.token_id]) < tolerance
