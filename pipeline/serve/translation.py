"""A request's body, as the arguments of ``StaticLLMPipeline.astream`` for each of its choices."""

from typing import Any

from pipeline.serve.failures import Failure
from pipeline.serve.schemas import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    Object,
    ResponseFormat,
    Sampling,
)

Arguments = dict[str, Any]


def chat_arguments(request: ChatRequest) -> list[Arguments]:
    if request.top_logprobs and not request.logprobs:
        raise _invalid("top_logprobs", "needs logprobs to be true")
    tools, tool_choice = _tools_and_choice(request)
    thinking = {"enable_thinking": False} if request.reasoning_effort == "none" else {}
    arguments = {
        "logprobs": request.top_logprobs if request.logprobs else None,
        "tools": tools,
        "tool_choice": tool_choice,
        "parallel_tool_calls": request.parallel_tool_calls,
        "template_args": thinking | request.chat_template_kwargs,
    }
    return _choices(request, [[dict(message) for message in request.messages]], arguments)


def completion_arguments(request: CompletionRequest) -> list[Arguments]:
    prompt: Any = request.prompt
    is_list = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    if request.best_of not in (None, request.n):
        raise _invalid("best_of", "is supported only where it equals n")
    return _choices(request, prompt if is_list else [prompt], {"logprobs": request.logprobs})


def _choices(request: GenerationRequest, prompts: list[Any], own: Arguments) -> list[Arguments]:
    """A prompt's choices take the seeds from the request's on, so that they differ."""
    if len(prompts) * request.n > MAX_CHOICES:
        raise _invalid("n", f"times the number of prompts may be at most {MAX_CHOICES}")
    arguments, seed = _shared_arguments(request) | own, request.seed
    return [
        arguments
        | {"prompt": prompt, "seed": seed if seed is None or not at else (seed + at) % 2**64}
        for prompt in prompts
        for at in range(request.n)
    ]


def _shared_arguments(request: GenerationRequest) -> Arguments:
    limits = filter(None, (request.max_tokens, request.max_completion_tokens))
    stop = [request.stop] if isinstance(request.stop, str) else request.stop
    return {name: getattr(request, name) for name in Sampling.model_fields} | {
        "max_new_tokens": min(limits, default=None),
        "top_k": 0 if request.top_k == -1 else request.top_k,  # as other servers spell "all"
        "stop": list(filter(None, stop)),
        "logit_bias": {int(token): bias for token, bias in request.logit_bias.items()} or None,
        "json_schema": _schema(request.response_format),
    }


def _schema(wanted: ResponseFormat) -> Object | None:
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise _invalid("response_format", "takes json_schema if, and only if, that is its type")
    if wanted.json_schema:
        return wanted.json_schema.json_schema
    return {"type": "object"} if wanted.type == "json_object" else None


def _tools_and_choice(request: ChatRequest) -> tuple[list[Object], str | Object]:
    choice: Any = request.tool_choice
    match choice:
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            names = {_name(tool) for tool in allowed}
            if not names <= {_name(tool) for tool in request.tools} - {None}:
                raise _invalid("tool_choice", "allows a function that is not among the tools")
            return [tool for tool in request.tools if _name(tool) in names], mode
    return request.tools, choice


def _name(tool: object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None


def _invalid(param: str, problem: str) -> Failure:
    return Failure(400, f"{param} {problem}.", "invalid_value", param)
