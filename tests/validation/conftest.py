import pytest

from covidapp.evaluation import bootstrap


@pytest.fixture(autouse=True)
def reduce_resample_count(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 20)
