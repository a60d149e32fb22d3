import pytest

from pipeline.device import block_attention
from tests.support.models import SMOLLM, real_model, tiny_model


@pytest.fixture(scope="session", autouse=True)
def pipeline_cache(tmp_path_factory):
    """Keeps tests, and the commands that they start, out of the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIPELINE_CACHE", str(folder))
        patch.delenv("PIPELINE_CACHE_LIMIT_GB", raising=False)
        yield folder


@pytest.fixture(scope="session", autouse=True)
def shared_rounding_models():
    """They have no weights, and compiling them for every pipeline takes a tenth of the time."""
    compiled, compile_rounding = {}, block_attention._compile_rounding

    def once(*arguments):
        if (key := repr(arguments)) not in compiled:
            compiled[key] = compile_rounding(*arguments)
        return compiled[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(block_attention, "_compile_rounding", once)
        yield


@pytest.fixture(scope="session")
def tiny():
    """``tiny(family, weights=None, **config_overrides)`` gives ``.checkpoint`` and ``.ir``."""
    return tiny_model


@pytest.fixture(scope="session")
def smollm():
    return real_model(SMOLLM, "int8")
