"""An engine's process: one JSON call a line on standard input, one answer a line on output."""

import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from llm_bench.timing import Batch, Request


def memory_mb() -> dict[str, float]:
    import psutil

    info: Any = psutil.Process().memory_info()
    if sys.platform == "win32":
        peak = info.peak_wset
    elif sys.platform == "darwin":
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes there
    else:  # not getrusage, whose peak starts from the parent's
        status = Path("/proc/self/status").read_text(encoding="utf-8")
        peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024
    return {"resident_mb": info.rss / 1e6, "peak_mb": peak / 1e6}


def main() -> None:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # no usage events
    answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # libraries print
    module, options = sys.argv[1], json.loads(sys.argv[2])
    engine = importlib.import_module(f"llm_bench.engines.{module}").Engine(**options)
    for line in sys.stdin:
        method, request = json.loads(line)
        if method == "generate_many":
            began, tokens = time.perf_counter(), engine.generate_many(Batch(**request))
            result: object = time.perf_counter() - began, tokens
        else:
            result = memory_mb() if method == "memory" else engine.generate(Request(**request))
        print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    main()
