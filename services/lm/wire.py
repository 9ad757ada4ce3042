"""The gateway's pipeline has yet to import these from lm_protocol."""

from triptych.services.lm_protocol.wire import WINDOW_TOKENS, item_message, sampling_params_message

__all__ = ["WINDOW_TOKENS", "item_message", "sampling_params_message"]
