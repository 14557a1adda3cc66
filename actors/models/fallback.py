"""A model that stands for several, in order of preference."""

from cellkeep.actors import logs
from cellkeep.actors.models.attempts import attempt, name_of
from cellkeep.actors.models.model import Model, ModelRequest, Reply
from cellkeep.actors.models.names import check_model, resolve_model
from cellkeep.actors.models.repairs import is_about_history
from cellkeep.store_sqlite.values.errors import InvalidRequestError, ModelError


class Fallback:
    """Ask the first model, and move to the next whenever one fails.

    Half a reply is taken back before the next model begins. If all of them fail, and one failure
    may pass, the agent's `model_retries` start again from the first.
    """

    _makes_own_attempts = True

    def __init__(self, *models: Model | str) -> None:
        if not models:
            raise InvalidRequestError("Fallback needs models, as in Fallback(first, second).")
        for model in models:
            check_model(model)
        self._given = models
        self._models: list[Model] = []

    def __repr__(self) -> str:
        return f"Fallback({', '.join(map(repr, self._given))})"

    async def generate(self, request: ModelRequest, reply: Reply) -> None:
        """Push the reply of the first model that gives a whole one."""
        self._check_ready()
        errors: list[ModelError] = []
        for model in self._models:
            reply._take_back()
            if (error := await attempt(model, request, reply)) is None:
                return
            errors.append(error)
            log = logs.about(request.session_id, reply._run_id)
            log.warning("The model %s of a Fallback failed. %s", name_of(model), error)
        # The loop can mend a history, and can wait out a passing failure.
        raise max(reversed(errors), key=lambda error: (is_about_history(error), error.retryable))

    def _check_ready(self) -> None:
        self._models = self._models or [resolve_model(model) for model in self._given]
