"""The server's command line, and the settings that it gives."""

import argparse
import ipaddress
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from pipeline import InvalidInput
from pipeline.api import Memory
from pipeline.cli import add_model_arguments

KEY_VARIABLE = "PIPELINE_API_KEY"


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    api_key: str | None = field(repr=False)
    allowed_hosts: frozenset[str]
    allowed_origins: frozenset[str]
    max_queue: int
    keep_alive: float


def parse_arguments(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="static-llm serve", description="Serve models through OpenAI's and Ollama's HTTP APIs."
    )
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    add(
        "--port",
        type=_within(int, 0, 65535),
        default=8000,
        help="0 picks a free one (default: %(default)s)",
    )
    add(
        "--api-key",
        default=os.environ.get(KEY_VARIABLE) or None,
        metavar="KEY",
        help=f"the bearer token to require; needed beyond loopback (default: ${KEY_VARIABLE})",
    )
    add(
        "--allow-host",
        action="append",
        default=[],
        type=_shaped(r"\*|[\w.-]+|[\da-f]*:[\da-f]*:[\da-f:.]*", "a host name without a port"),
        metavar="NAME",
        help="another name that clients may call this server by, or *; may be repeated",
    )
    add(
        "--allow-origin",
        action="append",
        default=[],
        type=_shaped(r"\*|[a-z][\w+.-]*://[^/*\s]+", "an origin such as http://localhost:3000"),
        metavar="ORIGIN",
        help="a web origin whose pages may use this server, or *; may be repeated",
    )
    add(
        "--max-queue",
        type=_within(int, 0, 4096),
        default=256,
        metavar="N",
        help="replies under way or waiting, above which more get 429 (default: %(default)s)",
    )
    add(
        "--keep-alive",
        type=_within(float, 0.01, 3600),
        default=2.0,
        metavar="SECONDS",
        help="silence after which a stream gets a comment (default: %(default)s)",
    )
    add(
        "--spare-cache-mb",
        type=int,
        default=min(4096, Memory.now().total // 8 >> 20),
        metavar="MB",
        help="memory for the caches of other recent conversations (default here: %(default)s)",
    )
    add(
        "--memory-mb",
        type=_within(int, 1, 2**31),
        default=Memory.now().available >> 20,
        metavar="MB",
        help="for all loaded models and their caches (default: what is free, now %(default)s)",
    )
    add("--embedding-model", metavar="MODEL", help="a sentence-transformers model, for embeddings")
    add_model_arguments(parser)
    return parser.parse_args(arguments)


def settings_from(args: argparse.Namespace) -> Settings:
    if args.api_key is not None and not re.fullmatch(r"[!-~]+", args.api_key):
        raise InvalidInput("The API key must be one or more ASCII characters, without spaces.")
    host = args.host.lower().strip("[]")
    if args.api_key is None and not is_loopback(host):
        raise InvalidInput(
            f"Other machines could reach the server on {args.host!r}, so it needs an API key. "
            f"Set {KEY_VARIABLE} or pass --api-key."
        )
    return Settings(
        host=host,
        port=args.port,
        api_key=args.api_key,
        allowed_hosts=frozenset(args.allow_host),
        allowed_origins=frozenset(args.allow_origin),
        max_queue=args.max_queue,
        keep_alive=args.keep_alive,
    )


def is_loopback(host: str) -> bool:
    """Names are not looked up, because whoever owns one decides where it points."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _within(kind: type, low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"expected {low} to {high}, not {text}")
        return value

    return number


def _shaped(pattern: str, wanted: str) -> Callable[[str], str]:
    def name(text: str) -> str:
        if not re.fullmatch(pattern, value := text.lower().removesuffix("/")):
            raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}")
        return value

    return name
