import json
from dataclasses import replace

import pytest

from covidapp.errors import WeightsError
from covidapp.models.manifest import Manifest, ParentModel, TrainingMetadata
from covidapp.models.weights import load_weights
from covidapp.render.evidence_tables import build_tables


@pytest.fixture
def manifest_path(tmp_path):
    load_weights().manifest.save(tmp_path / "manifest.json")
    return tmp_path / "manifest.json"


def test_bundled_weights_match_their_checksums_and_size_limits():
    weights = load_weights()
    weights.verify_checksums()
    sizes = [file.stat().st_size for file in weights.directory.iterdir()]
    assert sum(sizes) < 50e6
    assert max(sizes) < 25e6


def test_manifest_round_trips_through_file(manifest_path):
    assert Manifest.load(manifest_path) == load_weights().manifest


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda document: document.update(format=99), "format 99.*Upgrade"),
        (lambda document: document.pop("format"), "damaged"),
        (lambda document: document["models"][0]["spec"].update(kind="forest"), r"models\.0\.spec\.kind"),
        (lambda document: document["models"][0]["spec"]["preprocessing"].update(rimm=1), r"preprocessing\.rimm"),
        (lambda document: document["models"][0]["spec"]["preprocessing"].update(margin=float("nan")), "finite"),
    ],
)
def test_invalid_manifest_error_names_the_cause(manifest_path, modify, message):
    document = json.loads(manifest_path.read_text())
    modify(document)
    manifest_path.write_text(json.dumps(document))
    with pytest.raises(WeightsError, match=message):
        Manifest.load(manifest_path)


def test_parents_accept_dicts_and_appear_in_the_provenance_table(tmp_path):
    parent = {"role": "teacher", "name": "large", "sha256": "a" * 64}
    training = TrainingMetadata(command="python -m train scout", commit="b" * 40 + "-dirty", parents=[parent])
    Manifest({"scout": replace(load_weights().manifest.models["scout"], training=training)}).save(tmp_path / "m.json")
    manifest = Manifest.load(tmp_path / "m.json")
    assert manifest.models["scout"].training.parents == (ParentModel(**parent),)
    (row,) = build_tables(manifest)["provenance"].rows
    assert row[:5] == ["scout", "`python -m train scout`", "b" * 12 + "-dirty", "–", f"teacher large ({'a' * 12})"]
