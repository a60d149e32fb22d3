"""Reports on this machine, then checks and times a model on its devices. Also manages the cache."""

import argparse
import json
import time
from collections.abc import Iterable

from pipeline import PipelineError
from pipeline.api import DiskCache
from pipeline.cli import add_model_arguments, open_pipeline, printable, run_command
from pipeline.doctor import display
from pipeline.doctor.privacy import without_user
from pipeline.doctor.report import Report, compare, machine_report, model_report, timing_report


def main() -> int:
    args = _parser().parse_args()
    report: Report = {}

    def show(part: Report, lines: Iterable[str]) -> None:
        report.update(part)
        if not args.json:
            print(printable("\n".join(lines)), flush=True)

    try:
        cache = DiskCache(args.cache_dir)
        if args.list:
            entries = cache.entries()
            show({"entries": entries}, display.entry_lines(entries, f"{cache.root} holds"))
        elif args.remove is not None:
            entries = cache.remove(args.remove)
            show({"removed": entries}, display.entry_lines(entries, "Removed"))
        else:
            machine = machine_report(cache)
            show(machine, display.machine_lines(machine))
            if not args.no_model:
                model = _try_model(args, args.device, args.self_check and "again")
                show({"model": model}, display.model_lines(model))
                if args.device.lower() == "auto" and model["npu"] and not args.compile:
                    comparison = compare({"NPU": model["timing"]} | _other_timings(args))
                    show(comparison, display.comparison_lines(comparison))
                return int(model["npu_failed"])
    except PipelineError as error:
        report["error"] = str(error)
        raise
    finally:  # a bug report is wanted most when something failed
        if args.json:
            if not args.list and args.remove is None:
                paths = (value for _, value in args.properties or () if {"/", "\\"} & set(value))
                given = [args.model, args.draft, args.retrieval, args.cache_dir, *paths]
                report = without_user(report, given)
            print(json.dumps(report, indent=2), flush=True)
    return 0


def _try_model(args: argparse.Namespace, device: str, self_check: bool | str) -> Report:
    started = time.perf_counter()
    with open_pipeline(args, device=device, self_check=self_check) as llm:
        opening_seconds = time.perf_counter() - started
        llm.compile_all()
        if args.compile:
            return model_report(llm)
        timing = timing_report(llm) | {"opening_seconds": opening_seconds}
        return model_report(llm) | {"timing": timing}


def _other_timings(args: argparse.Namespace) -> dict[str, Report]:
    """Times the other two devices. The CPU alone gets neither the given rows nor NPU properties."""
    own = [(name, value) for name, value in args.properties or () if not name.startswith("NPU")]
    on_cpu = vars(args) | {"properties": own, "prefill_rows": None, "decode_rows": None}
    return {
        "NPU+CPU": _try_model(args, "NPU+CPU", args.self_check)["timing"],
        "CPU": _try_model(argparse.Namespace(**on_cpu), "CPU", False)["timing"],
    }


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="static-llm doctor", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON, for a bug report")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--no-model", action="store_true", help="report on the machine, and load no model")
    add(
        "--compile",
        action="store_true",
        help="instead of timing, compile every shape for an NPU into the cache; on the CPU, "
        "check that the model compiles, and cache its rewritten graphs and probe",
    )
    add("--list", action="store_true", help="list the cached models")
    add("--remove", metavar="NAME", help="remove a model from the cache, or one entry by its id")
    add_model_arguments(parser)
    return parser


if __name__ == "__main__":
    run_command(main)
