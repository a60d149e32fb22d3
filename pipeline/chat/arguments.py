"""The chat's command line."""

import argparse
import json
import shlex
from typing import Any

from pipeline.api import Options
from pipeline.cli import add_model_arguments
from pipeline.cli.documents import read_text
from pipeline.errors import InvalidInput

NUMBERS = {
    "max_new_tokens": (int, "longest reply (default: until it ends or the context is full)"),
    "temperature": (float, "0 always takes the likeliest token"),
    "top_k": (int, "sample from this many of the likeliest tokens"),
    "top_p": (float, "sample from the likeliest tokens that add up to this probability"),
    "min_p": (float, "leave out tokens below this share of the top probability"),
    "repetition_penalty": (float, "above 1, discourages tokens that the chat already has"),
    "presence_penalty": (float, "taken from the score of each token that the reply already has"),
    "frequency_penalty": (float, "the same, for each time that the reply has it"),
    "seed": (int, "makes sampled replies repeatable"),
}
_OLLAMA_NAMES = {"num_predict": "max_new_tokens", "repeat_penalty": "repetition_penalty"}
_SWITCH = {"": True, "on": True, "true": True, "off": False, "false": False}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="static-llm chat",
        description="Chat with a language model. With --prompt or piped input, write one reply "
        "to standard output and exit.",
    )
    add = parser.add_argument_group("chat").add_argument
    add("--prompt", metavar="TEXT", help="answer this and exit")
    add("--system", metavar="TEXT", help="the system prompt")
    add(
        "--file",
        action="append",
        default=[],
        metavar="PATH",
        help="put a text, PDF or .docx file, a folder or a pattern into the chat; may be repeated; "
        "- is standard input",
    )
    add("--load", metavar="PATH", help="continue a chat that /save wrote")
    add(
        "--batch",
        metavar="FILE",
        help="answer each line of this JSON Lines file; - is standard input",
    )
    add(
        "--output",
        metavar="FILE",
        help="for --batch, which resumes it; - is standard output (default: NAME.replies.jsonl)",
    )
    add("--json-schema", metavar="FILE", help="make every reply JSON that fits this schema")
    add(
        "--markdown",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="on a terminal, render Markdown and wrap at words (default: on)",
    )
    add(
        "--think",
        action=argparse.BooleanOptionalAction,
        help="turn thinking on or off, in a model that has the switch",
    )

    add = parser.add_argument_group(
        "sampling", "Unset options come from the model's generation_config.json."
    ).add_argument
    for name, (kind, explanation) in NUMBERS.items():
        metavar = "N" if kind is int else "X"
        add("--" + name.replace("_", "-"), type=kind, metavar=metavar, help=explanation)
    add("--stop", action="append", metavar="TEXT", help="end a reply here; may be repeated")
    add(
        "--logit-bias",
        action="append",
        type=_id_and_bias,
        metavar="ID=X",
        help="add X to a token's score; may be repeated",
    )
    add("--ignore-eos", action="store_true", help="go on past the model's end tokens")
    add_model_arguments(parser)
    args = parser.parse_args()
    if args.batch is not None and (args.prompt is not None or args.file or args.load):
        parser.error("--batch cannot be combined with --prompt, --file or --load")
    if args.batch is None and args.output is not None:
        parser.error("--output needs --batch")
    return args


def generation_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for each reply."""
    options = {name: getattr(args, name) for name in (*NUMBERS, "stop", "ignore_eos")}
    if args.logit_bias:
        options["logit_bias"] = dict(args.logit_bias)
    if args.think is not None:
        options["template_args"] = {"enable_thinking": args.think}
    if args.json_schema is not None:
        options["json_schema"] = _read_schema(args.json_schema)
    Options(**options)  # a mistake is reported now, not after the model has loaded
    return {name: value for name, value in options.items() if value is not None}


def changed_options(options: dict[str, Any], setting: str) -> dict[str, Any]:
    """``options`` with a setting such as "temperature 0.5" applied. Ollama's spellings work too."""
    name, _, text = setting.removeprefix("parameter ").strip().partition(" ")
    name, text = name.lstrip("-").replace("-", "_").lower(), text.strip()
    name = _OLLAMA_NAMES.get(name, name)
    value: Any = None
    if name == "nothink":
        name, text = "think", "off"
    if name not in (*NUMBERS, "think", "stop"):
        raise InvalidInput(f"There is no setting {name!r}. Use: {', '.join(NUMBERS)}, stop, think.")
    try:
        if text == "default":
            pass
        elif name == "think":
            value = {"enable_thinking": _SWITCH[text.lower()]}
        elif name == "stop":
            value = [word.replace("\\n", "\n") for word in shlex.split(text)]
        else:
            value = NUMBERS[name][0](text)
    except KeyError, ValueError:
        wanted = {"think": "on, off", "stop": "texts in quotes"}.get(name, "a number")
        raise InvalidInput(f"{name} takes {wanted} or default, not {text!r}.") from None
    changed = options | {"template_args" if name == "think" else name: value}
    return {name: value for name, value in changed.items() if value is not None}


def _id_and_bias(text: str) -> tuple[int, float]:
    token_id, _, bias = text.partition("=")
    try:
        return int(token_id), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected ID=X, such as 42=-5, not {text!r}") from None


def _read_schema(path: str) -> dict[str, Any]:
    text = read_text(path)
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(schema, dict):
        raise InvalidInput(f'{path} must hold a JSON Schema, such as {{"type": "object"}}.')
    return schema
