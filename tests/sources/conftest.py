import shutil

import pytest

from pipeline.sources import obtain
from pipeline.store import Store


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "mon caché")


@pytest.fixture
def get(store):
    def get(model, weights=None, int4_groups=(128, 64, 32)):
        return obtain(model, weights=weights, int4_groups=int4_groups, store=store)

    return get


@pytest.fixture
def checkpoint(tiny, tmp_path):
    return shutil.copytree(tiny("llama").checkpoint, tmp_path / "mon modèle")


@pytest.fixture
def ir(tiny, tmp_path):
    return shutil.copytree(tiny("llama", "int8").ir, tmp_path / "modèle prêt")
