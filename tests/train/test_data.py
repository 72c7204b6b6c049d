import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import covidapp
from covidapp.core.box import Box
from covidapp.core.labels import Modality
from covidapp.core.resample import resize_image
from covidapp.errors import DataError
from covidapp.models.weights import load_weights
from train.data import augment, images
from train.data.dataset import DatasetRecord, compute_data_checksum, load_records
from train.data.model_labels import add_model_labels


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace(",", ";").encode(),
        lambda text: text.replace(",", ", ").replace("split", "Split").replace("covid", "COVID").encode(),
        lambda text: ("\n" + text + ",,,,,\n\n").encode(),
    ],
)
def test_manifest_variants_in_another_directory_give_the_same_checksum(phantom_dataset, edit_manifest, edit):
    records, expected = load_records(edit_manifest(edit)), load_records(phantom_dataset)
    assert [record.image_path.name for record in records] == [record.image_path.name for record in expected]
    assert compute_data_checksum(records) == compute_data_checksum(expected)


@pytest.mark.parametrize(("old", "new"), [("lesion1.png", "lesion2.png"), ("covid", "pneumonia"), ("val", "train")])
def test_checksum_changes_with_any_annotation(phantom_dataset, edit_manifest, old, new):
    edited = load_records(edit_manifest(lambda text: text.replace(old, new).encode()))
    assert compute_data_checksum(edited) != compute_data_checksum(load_records(phantom_dataset))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("test,covid,35", "test,covid,2", "Patient 2 is in both train and test"),
        ("val", "dev", "line 26"),
        ("covid", "flu", "label 'flu'"),
        ("lung.png", "missing.png", "does not exist"),
        ("split", "part", "'split'"),
        ("patient", "rale_min", "rale_min and rale_max must both be integers"),
    ],
)
def test_load_records_rejects_invalid_manifest(edit_manifest, old, new, message):
    with pytest.raises(DataError, match=message):
        load_records(edit_manifest(lambda text: text.replace(old, new).encode()))


def test_load_records_accepts_spaced_column_names_and_exponents(tmp_path):
    Image.new("L", (40, 40)).save(tmp_path / "a.png")
    (tmp_path / "manifest.csv").write_text(
        "Image,Split,Modality,Pixel mm,percent,RALE min,RALE max\na.png,train,ct,0.7,1.25E+01,3,5.0\n"
    )
    (record,) = load_records(tmp_path)
    assert record.pixel_mm == 0.7
    assert record.involvement_pct == 12.5
    assert record.rale_range == (3, 5)


def test_load_records_parses_boxes_percent_signs_and_decimal_commas(phantom_dataset, tmp_path):
    shutil.copy(phantom_dataset / "0.png", tmp_path)
    (tmp_path / "manifest.csv").write_text(
        "image;split;modality;boxes;percent;slice_mm\n"
        '0.png;train;ct;"10 20 30 40; 1.0 2 3 4";12,5%;3\n0.png;train;ct;None;0;\n'
    )
    first, second = load_records(tmp_path)
    assert first.boxes == (Box(20, 60, 10, 40), Box(2, 6, 1, 4))
    assert first.involvement_pct == 12.5
    assert first.slice_mm == 3
    assert second.boxes == ()
    assert second.involvement_pct == 0
    assert second.has_lesion_ground_truth


def test_model_labels_never_replace_annotations(scans, tmp_path):
    scan = covidapp.read(scans / "ct-slices/covid-patient4-date2.dcm")
    Image.fromarray(scan.get_windowed_slice(0)).save(tmp_path / "a.png")
    record = DatasetRecord(tmp_path / "a.png", "train", Modality.CT, "covid")
    records = [record, replace(record, label="normal"), replace(record, lesion_path=tmp_path / "annotated.png")]
    labelled, healthy, annotated = add_model_labels(records, load_weights(), tmp_path / "cache")
    assert labelled.is_lesion_model_labelled
    assert healthy.lesion_path is None
    assert annotated.lesion_path == tmp_path / "annotated.png"
    assert not annotated.is_lesion_model_labelled
    lungs, lesions = (images.load_mask(record, path) > 0 for path in (labelled.lung_path, labelled.lesion_path))
    assert 0.2 < lesions.sum() / lungs.sum() < 0.5


def test_training_crop_equals_serving_crop():
    image = resize_image(np.random.default_rng(0).integers(0, 256, (9, 9), dtype=np.uint8), (90, 90))
    box = Box(10, 70, 20, 60)
    warped = augment.AffineTransform.from_box(box, (64, 96), None).warp_image(image)
    assert np.abs(warped.astype(int) - resize_image(box.crop(image), (64, 96)))[1:-1, 1:-1].max() <= 1
