"""Models by name, such as "openai:gpt-6-luna"."""

import functools
from collections.abc import Callable
from typing import Any

from cellkeep.actors.models.demo import DemoModel
from cellkeep.actors.models.model import Model
from cellkeep.actors.models.providers.anthropic import AnthropicModel
from cellkeep.actors.models.providers.openai import OpenAIModel
from cellkeep.store_sqlite.values.errors import InvalidRequestError

_PROVIDERS: dict[str, Callable[..., Model]] = {
    "openai": OpenAIModel,
    "openai-responses": functools.partial(OpenAIModel, api="responses"),
    "anthropic": AnthropicModel,
}


def check_model(model: Model | str) -> None:
    if isinstance(model, str):
        provider, _, name = model.partition(":")
        if model == "demo" or (provider in _PROVIDERS and name):
            return
    elif callable(getattr(model, "generate", None)):
        return
    names = ", ".join(f"'{provider}:NAME'" for provider in _PROVIDERS)
    raise InvalidRequestError(
        f"{model!r} is not a model. Use {names}, 'demo', or an object with a generate method."
    )


def resolve_model(model: Model | str, **settings: Any) -> Model:
    """Called as the runtime opens, so that a missing key stops it before any turn can fail."""
    if model == "demo":
        return DemoModel()
    if isinstance(model, str):
        provider, _, name = model.partition(":")
        model = _PROVIDERS[provider](name, **settings)
    if check_ready := getattr(type(model), "_check_ready", None):
        check_ready(model)
    return model
