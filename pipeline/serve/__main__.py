"""Serve a model through OpenAI's HTTP API."""

from importlib.util import find_spec

from pipeline import MissingExtra
from pipeline.cli import open_pipeline, run_command
from pipeline.serve.settings import parse_arguments, settings_from


def main() -> None:
    args = parse_arguments()
    settings = settings_from(args)
    if not all(map(find_spec, ("fastapi", "pydantic", "uvicorn"))):
        raise MissingExtra("The server", "serve")
    from pipeline.serve.server import listen, serve

    listen(settings).close()  # a busy port is reported before the model loads, not after
    with open_pipeline(args, spare_cache_mb=args.spare_cache_mb) as llm:
        llm.prepare()
        serve(llm, settings)


if __name__ == "__main__":
    run_command(main)
