import pytest

import kvcopy


@pytest.fixture(params=["native", "copy_to"], scope="module")
def path(request):
    """Runs a test on each path. A missing extension is a failure, not a skip."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVCOPY_BACKEND", request.param)
        assert kvcopy.backend() == request.param, "Build the extension: pip install -e ."
        yield request.param
