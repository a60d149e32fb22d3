"""What a saved KV cache depends on besides its tokens. Row counts and windows do not affect it."""

from dataclasses import asdict, replace

from pipeline.core import CORE
from pipeline.device.executor import Executor
from pipeline.device.profile import Role
from pipeline.device.routing import Router
from pipeline.sources import ModelFiles
from pipeline.store import Store, digest

Identity = dict[str, str | None]

# Each part, and what to say if it differs.
_DIFFERENCES = {
    "model": "it was computed by another model, or with other weights",
    "config": "it was computed with another config.json",
    "retrieval": "it was computed with other retrieval",
    "kv": "its type is {saved}, and this pipeline's is {own}",
    "device": "it was computed on the {saved}, and this pipeline runs on the {own}",
    "form": "it was computed by another form of the graph",
    "properties": "it was computed with other compile properties",
    "arithmetic": "it was computed with other arithmetic, as on another kind of CPU",
}
_CONFIG_NOTES = {"_name_or_path", "transformers_version"}
# These say where and how fast a model runs. Any other property is assumed to change its results.
_NEUTRAL_PROPERTIES = {
    "CACHE_DIR",
    "CACHE_MODE",
    "COMPILATION_NUM_THREADS",
    "ENABLE_CPU_PINNING",
    "ENABLE_HYPER_THREADING",
    "INFERENCE_NUM_THREADS",
    "LOG_LEVEL",
    "NPU_TURBO",
    "NPUW_WEIGHTS_BANK",
    "NUM_STREAMS",
    "PERF_COUNT",
    "SCHEDULING_CORE_TYPE",
}
_LAYER_ROLES: tuple[Role, ...] = ("prefill", "decode")


def identity_of(files: ModelFiles, store: Store, router: Router, retrieval: str | None) -> Identity:
    executor = router.executor
    graphs, profile = executor.graphs, executor.profile
    config = {key: value for key, value in files.config.items() if key not in _CONFIG_NOTES}
    properties = {
        f"{role}.{name}": str(value)
        for role in _LAYER_ROLES
        for name, value in profile.properties(role, graphs.geometry).items()
        if name not in _NEUTRAL_PROPERTIES
    }
    # These two fields only pick kernels, and "arithmetic" covers their effect.
    form = asdict(replace(graphs.form, vnni_formats=(), integer_projections=False))
    return {
        "model": files.fingerprint(store),
        "config": digest(config),
        "retrieval": retrieval,
        "kv": graphs.kv,
        "device": router.device,
        "properties": digest(properties),
        # Only what is switched on, so that a new choice leaves saved caches valid where it is off.
        "form": digest({name: value for name, value in form.items() if value}),
        "arithmetic": _arithmetic(executor),
    }


def _arithmetic(executor: Executor) -> str | None:
    """Includes the instruction sets: the probes try few rows, and could miss a rare difference."""
    if executor.arithmetic is None:
        return None
    instruction_sets = CORE.get_property(executor.profile.device, "OPTIMIZATION_CAPABILITIES")
    return digest([executor.arithmetic, sorted(instruction_sets)])


def difference(saved: Identity, own: Identity) -> str | None:
    """Why rows with the identity ``saved`` cannot be used, if they cannot."""
    if own["model"] is None:
        return "the model's files have changed since this pipeline opened them"
    for part, reason in _DIFFERENCES.items():
        if saved.get(part) != own[part]:
            return reason.format(saved=saved.get(part), own=own[part])
    return None
