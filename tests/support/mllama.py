"""Makes transformers' Mllama compute what Meta's own code does; see the family's README.md."""


def as_meta_trained(model):
    """Changes a model in place, with hooks that a copy keeps. Other families stay as they are."""
    if model.config.model_type != "mllama":
        return
    model.model.vision_model.transformer.register_forward_hook(_list_inputs_of_layers)
    for index in model.config.text_config.cross_attention_layers:
        layer = model.model.language_model.layers[index]
        layer.register_forward_pre_hook(_note_who_sees_a_picture, with_kwargs=True)
        layer.cross_attn.register_forward_hook(_silence_those_who_see_none)


def _list_inputs_of_layers(encoder, args, output):
    assert len(output.hidden_states) == len(encoder.layers), "transformers lists them itself again"
    output.hidden_states = (args[0], *output.hidden_states)


def _note_who_sees_a_picture(layer, args, kwargs):
    layer.cross_attn.sees_a_picture = kwargs["full_text_row_masked_out_mask"][:, 0]


def _silence_those_who_see_none(attention, args, output):
    return output[0] * attention.sees_a_picture, *output[1:]
