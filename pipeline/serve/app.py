"""The routes."""

import time
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from pipeline import StaticLLMPipeline
from pipeline.serve.exchange import Exchange
from pipeline.serve.failures import ErrorBody, as_failure
from pipeline.serve.formats import ChatFormat, CompletionFormat, Format
from pipeline.serve.guards import guards
from pipeline.serve.jobs import Jobs
from pipeline.serve.schemas import ChatRequest, CompletionRequest, GenerationRequest, Object
from pipeline.serve.settings import Settings
from pipeline.serve.translation import Arguments, chat_arguments, completion_arguments

_MAY_STREAM: dict[int | str, Any] = {200: {"content": {"text/event-stream": {}}}}


def create_app(llm: StaticLLMPipeline, jobs: Jobs, settings: Settings) -> FastAPI:
    app = FastAPI(
        title="Static LLM pipeline",
        docs_url=None,  # these two pages would load scripts from another site
        redoc_url=None,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
        middleware=guards(settings),
        exception_handlers={HTTPException: _refuse, RequestValidationError: _refuse},
        responses={"4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}},
    )
    card = {
        "id": llm.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "local",
        "max_model_len": llm.max_context,
    }

    def answer(
        request: GenerationRequest, choices: list[Arguments], form: type[Format]
    ) -> Response:
        return Exchange(
            jobs,
            [partial(llm.astream, **arguments) for arguments in choices],
            form(llm.name, request),
            streaming=request.stream,
            keep_alive=settings.keep_alive,
        )

    @app.post("/v1/chat/completions", responses=_MAY_STREAM)
    async def answer_chat(request: ChatRequest) -> Response:
        return answer(request, chat_arguments(request), ChatFormat)

    @app.post("/v1/completions", responses=_MAY_STREAM)
    async def continue_text(request: CompletionRequest) -> Response:
        return answer(request, completion_arguments(request), CompletionFormat)

    @app.get("/v1/models")
    async def list_models() -> Object:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Object:
        """Every name means the one model that is loaded."""
        return card

    @app.get("/health")
    async def report_health() -> Object:
        return {"status": "ok", "device": llm.device, "requests": len(jobs.unfinished)}

    return app


async def _refuse(request: Request, error: Exception) -> Response:
    return as_failure(error).response()
