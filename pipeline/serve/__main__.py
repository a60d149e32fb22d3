"""Serve models through OpenAI's and Ollama's HTTP APIs."""

from contextlib import closing

from pipeline import Embedder, StaticLLMPipeline
from pipeline.api import DiskCache, StoredModel
from pipeline.cli import open_pipeline, run_command
from pipeline.cli.model import for_another_model
from pipeline.serve.settings import parse_arguments, settings_from


def main() -> None:
    args = parse_arguments()
    settings = settings_from(args)
    from pipeline.serve.models import Models  # slow to import, which --help need not wait for
    from pipeline.serve.server import listen, serve

    listen(settings).close()  # a busy port is reported before the model loads, not after
    is_serving = False

    def open_model(stored: StoredModel | None) -> StaticLLMPipeline:
        own = for_another_model(args, stored.source, stored.weights) if stored else args
        llm = open_pipeline(own, spare_cache_mb=args.spare_cache_mb, download=not is_serving)
        llm.prepare()
        return llm

    cache, embedder = DiskCache(args.cache_dir), None
    if args.embedding_model is not None:
        device = "CPU" if args.device.upper() == "CPU" else "auto"
        embedder = Embedder(args.embedding_model, device, cache_dir=args.cache_dir)
    with closing(Models(open_model, cache, args.memory_mb << 20, args.model)) as models:
        is_serving = True
        serve(models, settings, embedder)


if __name__ == "__main__":
    run_command(main)
