"""The routes."""

import asyncio
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from pipeline import Embedder, PipelineError
from pipeline.serve.exchange import Exchange, json_response
from pipeline.serve.failures import ErrorBody, Failure, Refusal, as_failure
from pipeline.serve.guards import guards
from pipeline.serve.jobs import Jobs
from pipeline.serve.models import Card, Models
from pipeline.serve.protocols import completions, embeddings, ollama, responses
from pipeline.serve.protocols.bodies import Object
from pipeline.serve.protocols.common import Protocol
from pipeline.serve.protocols.response_items import ResponseStore
from pipeline.serve.settings import Settings

_EVENTS: dict[int | str, Any] = {200: {"content": {"text/event-stream": {}}}}
_LINES: dict[int | str, Any] = {200: {"content": {ollama.Ollama.media_type: {}}}}


def create_app(
    models: Models, jobs: Jobs, settings: Settings, embedder: Embedder | None
) -> FastAPI:
    app = FastAPI(
        title="Static LLM pipeline",
        docs_url=None,  # these two pages would load scripts from another site
        redoc_url=None,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
        middleware=guards(settings),
        exception_handlers={HTTPException: _refuse, RequestValidationError: _refuse},
        responses={"4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}},
    )
    store = ResponseStore()

    def answer(protocol: Protocol) -> Response:
        return Exchange(protocol, models, jobs, settings.keep_alive)

    async def answer_or_unload(protocol: ollama.Ollama) -> Response:
        if not protocol.unloads:
            return answer(protocol)
        await models.unload(card := await models.card(protocol.generation.model))
        protocol.model_name = card.name
        return json_response(protocol.whole([]))

    # Requests wait here and not in a thread each, which would use up the loop's thread pool.
    embedding = asyncio.Lock()

    async def embed(
        request: embeddings.EmbeddingsRequest | embeddings.OllamaEmbedRequest,
    ) -> Response:
        if embedder is None:
            message = "This server has no embedding model. Start it with --embedding-model."
            raise Failure(400, message, "no_embedding_model")
        with jobs.place(1, streaming=False):
            async with embedding:
                try:
                    return await asyncio.to_thread(lambda: json_response(request.answer(embedder)))
                except PipelineError as error:
                    raise as_failure(error) from error

    @app.post("/v1/embeddings")
    async def embed_texts(request: embeddings.EmbeddingsRequest) -> Response:
        return await embed(request)

    @app.post("/api/embed")
    async def embed_ollama_texts(request: embeddings.OllamaEmbedRequest) -> Response:
        return await embed(request)

    @app.post("/v1/chat/completions", responses=_EVENTS)
    async def answer_chat(request: completions.ChatRequest) -> Response:
        return answer(completions.ChatCompletions(request))

    @app.post("/v1/completions", responses=_EVENTS)
    async def continue_text(request: completions.CompletionRequest) -> Response:
        return answer(completions.TextCompletions(request))

    @app.post("/v1/responses", responses=_EVENTS)
    async def respond(request: responses.ResponsesRequest) -> Response:
        return answer(responses.Responses(request, store))

    @app.get("/v1/responses/{response_id}")
    async def recall_response(response_id: str) -> Response:
        return json_response(store.get(response_id).response)

    @app.delete("/v1/responses/{response_id}")
    async def forget_response(response_id: str) -> Object:
        store.remove(response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    @app.get("/v1/models")
    async def list_models() -> Object:
        return {"object": "list", "data": list(map(_described, await models.cards()))}

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Object:
        return _described(await models.card(name))

    @app.post("/api/chat", responses=_LINES)
    async def answer_ollama_chat(request: ollama.OllamaChatRequest) -> Response:
        return await answer_or_unload(ollama.OllamaChat(request))

    @app.post("/api/generate", responses=_LINES)
    async def answer_ollama_prompt(request: ollama.OllamaGenerateRequest) -> Response:
        return await answer_or_unload(ollama.OllamaGenerate(request))

    @app.get("/api/tags")
    async def list_ollama_models() -> Object:
        return {"models": list(map(ollama.listed, await models.cards()))}

    @app.get("/api/ps")
    async def list_loaded_models() -> Object:
        return {"models": list(map(ollama.running, models.loaded))}

    @app.post("/api/show")
    async def show_model(request: ollama.ShowRequest) -> Object:
        return ollama.shown(await models.card(request.model or request.name))

    @app.get("/api/version")
    async def report_version() -> Object:
        return {"version": ollama.API_VERSION}

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)  # Ollama's clients ask it
    @app.get("/health")
    async def report_health() -> Object:
        return {"status": "ok", "device": models.device, "requests": len(jobs.unfinished)}

    return app


def _described(card: Card) -> Object:
    return {
        "id": card.name,
        "object": "model",
        "created": int(card.modified),
        "owned_by": "local",
        "max_model_len": card.max_context,
    }


async def _refuse(request: Request, error: Exception) -> Response:
    return Refusal(as_failure(error))
