"""The run's model, as `/v1/models` describes it to OpenAI's and Anthropic's clients alike."""

from verifiers.v1.harnesses.utils.compaction import CONTEXT_WINDOW_FIELDS

from harness.adapter.client import EngineClient
from harness.adapter.dialects.fields import Json


def model_card(name: str, client: EngineClient) -> Json:
    """OpenAI has no field for the context's size, so it stands in those of Anthropic and of the common servers."""
    openai = {"id": name, "object": "model", "created": 0, "owned_by": "harness"}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    sizes = dict.fromkeys((*CONTEXT_WINDOW_FIELDS, "max_input_tokens"), client.context_length)
    return openai | anthropic | sizes | {"max_tokens": min(client.sampling.max_tokens, client.context_length)}


def model_list(name: str, client: EngineClient) -> Json:
    return {"object": "list", "data": [model_card(name, client)], "has_more": False, "first_id": name, "last_id": name}
