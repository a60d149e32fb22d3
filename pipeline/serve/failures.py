"""Every way that a request can fail, as an error in OpenAI's shape or in Ollama's."""

import json
import logging
import traceback
from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pipeline import ContextOverflow, InvalidInput, PipelineError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_LONGEST_PARAM = 200

logger = logging.getLogger(__name__)


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail | str  # Ollama's has only the message


class Failure(HTTPException):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message, headers)
        self.code = code
        self.param = param

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status_code >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status_code, usual)
        detail = ErrorDetail(message=self.detail, type=kind, param=self.param, code=self.code)
        return {"error": dict(detail)}

    @property
    def summary(self) -> str:
        """For the log. The message itself may quote a prompt."""
        return f"{self.status_code} {self.code or 'failed'}"


class Refusal(Response):
    def __init__(self, failure: Failure) -> None:
        super().__init__()
        self._failure = failure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The log gets the route's pattern, because the path itself is the client's text.
        failure, route = self._failure, scope.get("route")
        logger.info("%s: %s", route.path if route else "A request", failure.summary)
        body = {"error": failure.detail} if scope["path"].startswith("/api/") else failure.body()
        # JSONResponse cannot write a lone surrogate, and a message may quote one.
        response = Response(
            json.dumps(body), failure.status_code, failure.headers, "application/json"
        )
        await response(scope, receive, send)


def request_ended() -> Failure:
    return Failure(499, "The request has ended.", "ended")


def as_failure(error: Exception) -> Failure:
    match error:
        case Failure():
            return error
        case HTTPException(status_code=404):
            return Failure(
                404,
                "There is no such path. This server has /v1/chat/completions, /v1/responses, "
                "/v1/completions, /v1/embeddings and /v1/models, and under /api: chat, generate, "
                "embed, tags, show, ps and version.",
                "unknown_url",
            )
        case HTTPException(status_code=400):  # FastAPI could not read the body
            return Failure(
                400, f"The body is not JSON in UTF-8: {error.__cause__}.", "invalid_json"
            )
        case HTTPException():
            return Failure(error.status_code, f"{error.detail}.", headers=error.headers)
        case RequestValidationError():
            return _invalid_body(error)
        case ContextOverflow():
            # Agents look for OpenAI's opening words to know that they should shorten the chat.
            opening = f"This model's maximum context length is {error.max_context} tokens."
            return Failure(400, f"{opening} {error}", "context_length_exceeded")
        case InvalidInput():
            return Failure(400, str(error), "invalid_value")
    # An error's message may quote the prompt, so the log gets only its kind and place.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s:\n%s", type(error).__name__, frames.rstrip())
    if isinstance(error, PipelineError):
        return Failure(500, str(error))
    return Failure(500, f"The server failed with {type(error).__name__}. Its log says where.")


def _invalid_body(error: RequestValidationError) -> Failure:
    first = error.errors()[0]
    path = first["loc"][1:]
    if first["type"] == "json_invalid":
        return Failure(400, f"The body is not JSON: {first['ctx']['error']}.", "invalid_json")
    if not path and first["type"] == "too_long":
        return Failure(400, f"{first['msg']}.", "invalid_value")
    if not path:
        return Failure(400, "The body must be a JSON object.", "invalid_json")
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    param = "".join(steps)[1:_LONGEST_PARAM]
    match first["type"]:
        case "missing":
            return Failure(400, f"{param} is required.", "missing_required_parameter", param)
        case "extra_forbidden":
            message = f"{param} is not supported, and could change the answer. Leave it out."
            return Failure(400, message, "unsupported_parameter", param)
    return Failure(400, f"{param}: {first['msg']}.", "invalid_value", param)
