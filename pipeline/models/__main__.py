"""Lists the models on this disk and some to begin with, or removes one."""

import argparse
import json
from dataclasses import asdict

from pipeline.api import RECOMMENDED, DiskCache
from pipeline.cli import printable, run_command
from pipeline.cli.model import add_cache_argument
from pipeline.cli.tables import size, table


def main() -> None:
    args = _parser().parse_args()
    cache = DiskCache(args.cache_dir)
    if args.remove is not None:
        freed, kept = cache.remove_model(args.remove)
        print(printable(" ".join([f"Freed {size(freed)}.", *kept])))
        return
    rows = [holding.described() for holding in cache.holdings()]
    if args.json:
        recommended = [{"name": name} | asdict(each) for name, each in RECOMMENDED.items()]
        print(json.dumps({"on_disk": rows, "recommended": recommended}, indent=2))
        return
    on_disk = table(
        "On this disk",
        ["Name", "Kind", "Its files", "In our cache"],
        ([r["name"], r["kind"], size(r["file_bytes"]), size(r["cache_bytes"])] for r in rows),
    )
    print(
        printable(on_disk) if rows else "There is no model on this disk yet.",
        _recommended(),
        sep="\n\n",
    )


def _recommended() -> str:
    return table(
        "To begin with, as in: static-llm chat smollm2-360m",
        ["Name", "Memory", "Suits the NPU", "We have run it", "Install", "On the Hub"],
        (
            [
                name,
                f"{'' if model.we_have_run else 'about '}{model.memory_gb:g} GB",
                "by its format" if model.suits_npu else "no",
                "on a CPU" if model.we_have_run else "no",
                "export extra" if model.needs_export else "plain",
                model.hub_id,
            ]
            for name, model in RECOMMENDED.items()
        ),
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="static-llm models", description=__doc__)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--remove", metavar="NAME", help="delete a model's download, and all that was made from it")
    add_cache_argument(parser.add_argument)
    return parser


if __name__ == "__main__":
    run_command(main)
