"""A real Llama checkpoint whose weights are set, not trained, so that it gives fixed answers.

Its layer adds nothing, so each token decides the next one. Its chat template ends in a digit, the
number of the assistant's past turns, and that digit leads to that turn's answer. An answer is one
token, since a tool's grammar would force its own tokens between two, and so break the chain.
"""

import json
from pydoc_data.topics import topics

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END = "<|end|>"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant "
    "{{ messages | selectattr('role', 'eq', 'assistant') | list | length }}{% endif %}"
)


def call(tool, **arguments):
    """A call, in the syntax that Triptych teaches a model whose template has no tools."""
    text = json.dumps({"name": tool, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>{text}</tool_call>"


def write(folder, answers, context=32_768):
    """`answers` has a different text for each of up to ten turns."""
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    answers = [bytes_.pre_tokenize_str(answer)[0][0] for answer in answers]
    # Tokens learnt from some English, so that an agent's instructions fit the context.
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=4000,
        special_tokens=[END],
        initial_alphabet=bytes_.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(topics.values(), trainer)
    saved = json.loads(backend.to_str())
    ids = saved["model"]["vocab"]
    for answer in answers:
        ids.setdefault(answer, len(ids))
    backend = Tokenizer.from_str(json.dumps(saved))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, chat_template=TEMPLATE
    ).save_pretrained(folder)

    config = transformers.LlamaConfig(
        vocab_size=len(ids),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=context,
        bos_token_id=None,
        eos_token_id=ids[END],
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter.fill_(1 if parameter.ndim == 1 else 0)
    embeddings = model.model.embed_tokens.weight
    for turn, answer in enumerate(answers):
        embeddings[ids[str(turn)], turn] = 1
        model.lm_head.weight[ids[answer], turn] = 20
        embeddings[ids[answer], -1] = 1
    model.lm_head.weight[ids[END], -1] = 20
    model.save_pretrained(folder)
    return folder
