"""The bodies of requests. The library checks what it can: ranges, tools, schemas and parts."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import PydanticCustomError

# Bodies are checked on the event loop, which must not stall.
MAX_MESSAGES = 10_000
MAX_FIELDS = 256
MAX_CHOICES = 256

Object = dict[str, Any]


def _only(neutral: object) -> AfterValidator:
    """For a parameter that we lack, but which clients send with a value that asks for nothing."""

    def check(value: object) -> object:
        if value != neutral:
            raise PydanticCustomError("extra_forbidden", "Not supported")
        return value

    return AfterValidator(check)


def _expecting(wanted: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def check(value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise PydanticCustomError("union", f"Input should be {wanted}") from None

    return WrapValidator(check)


Objects = Annotated[list[Object], Field(fail_fast=True)]
Strings = Annotated[list[str], Field(fail_fast=True)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
TokenLimit = Annotated[int, Field(ge=1, lt=2**63)]


class Body(BaseModel):
    """A null is the same as leaving a field out. Any other unknown field is refused."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_FIELDS:
            raise PydanticCustomError("too_long", f"At most {MAX_FIELDS} fields are allowed")
        return {name: value for name, value in fields.items() if value is not None}


class ChatMessage(Body):
    model_config = ConfigDict(extra="allow")  # the chat template may read any field

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[str | Objects | None, _expecting("text or a list of text parts")] = None
    tool_calls: Objects | None = None
    function_call: Object | None = None
    audio: Annotated[Object | None, _only({})] = None
    images: Annotated[list[Any] | None, _only([])] = None


class StreamOptions(Body):
    model_config = ConfigDict(extra="ignore")  # none of them can change the answer

    include_usage: bool = False


class JsonSchema(Body):
    json_schema: Object = Field({"type": "object"}, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Sampling(Body):
    """These go to the library under the same names."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool | None = None


class Labels(Body):
    """These cannot change the answer, and are not used."""

    model: str | None = None
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prediction: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    cache_prompt: Any = None
    keep_alive: Any = None


class GenerationRequest(Sampling, Labels):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    stop: Annotated[str | Strings, _expecting("a string or a list of strings")] = []
    logit_bias: Annotated[dict[TokenKey, float], Field(fail_fast=True)] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1


class ChatRequest(GenerationRequest):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}]
        }
    )

    messages: Annotated[
        list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    ]
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Objects = []
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | Object,
        _expecting("'auto', 'none', 'required' or an object that names a function"),
    ] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Object = {}
    reasoning_effort: Annotated[str | None, _only("none")] = None
    modalities: Annotated[Strings, _only(["text"])] = ["text"]
    verbosity: Annotated[str, _only("medium")] = "medium"


class CompletionRequest(GenerationRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 16}]}
    )

    prompt: Annotated[
        str | TokenIds | Annotated[list[str | TokenIds], Field(max_length=MAX_CHOICES)],
        _expecting(f"a text or a list of token ids, or a list of up to {MAX_CHOICES} of them"),
    ]
    logprobs: int | None = None
    best_of: int | None = None
    echo: Annotated[bool, _only(False)] = False
    suffix: Annotated[str, _only("")] = ""
