"""What the bodies of requests share. The library checks ranges, tools, schemas and parts."""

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

# Bodies are validated on the event loop, so these bound the time that one can take.
MAX_MESSAGES = 10_000
MAX_FIELDS = 256

Object = dict[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]


def only(neutral: object) -> AfterValidator:
    """For a parameter that we lack, but which clients send with a value that asks for nothing."""

    def check(value: object) -> object:
        if value != neutral:
            raise PydanticCustomError("extra_forbidden", "Not supported")
        return value

    return AfterValidator(check)


def expecting(wanted: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def check(value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise PydanticCustomError("union", f"Input should be {wanted}") from None

    return WrapValidator(check)


Objects = Annotated[list[Object], Field(fail_fast=True)]
Strings = Annotated[list[str], Field(fail_fast=True)]
Stops = Annotated[str | Strings, expecting("a string or a list of strings")]
TokenLimit = Annotated[int, Field(ge=-1, lt=2**63)]  # -1 means no limit
ToolChoice = Annotated[
    Literal["auto", "none", "required"] | Object,
    expecting("'auto', 'none', 'required' or an object that names a function"),
]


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


class StreamOptions(Body):
    model_config = ConfigDict(extra="ignore")  # none of them can change the answer

    include_usage: bool = False


class JsonSchema(Body):
    json_schema: Object = Field(default={"type": "object"}, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced


class Sampling(Body):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None  # its name in llama.cpp and Ollama
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    stop: Stops = []

    def options(self) -> Object:
        """These fields as keywords of ``generate``."""
        options = {name: getattr(self, name) for name in Sampling.model_fields}
        repeat_penalty = options.pop("repeat_penalty")
        if self.repetition_penalty is None:
            options["repetition_penalty"] = repeat_penalty
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return options | {
            "top_k": 0 if self.top_k == -1 else self.top_k,  # as other servers spell "all"
            "stop": list(filter(None, stops)),
        }


class OpenAIRequest(Sampling):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These cannot change the answer, and are not used.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prediction: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    cache_prompt: Any = None
    keep_alive: Any = None


def token_limit(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None and limit >= 0), default=None)
