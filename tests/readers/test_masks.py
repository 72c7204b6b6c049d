"""Masks as other tools write them."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from scipy import ndimage

import covidapp
from covidapp.core.labels import EFFUSION, LESIONS, LOBES, LUNGS, Lesion, Lobe, Lung
from covidapp.errors import ScanError
from covidapp.export.masks import write_nifti
from covidapp.readers.mask import merge_lobes, read_aligned_labels, read_aligned_mask, read_label_volume
from covidapp.readers.memory import convert_to_scan
from covidapp.readers.pairing import find_mask_files
from covidapp.readers.segment_names import OTHER_ANATOMY, interpret_segment_name
from tests.support.phantoms import (
    PIXEL_MM,
    SLICE_SPACING_MM,
    create_chest_phantom,
    create_ct_datasets,
    create_phantom_masks,
    save_datasets,
)

HU = create_chest_phantom(12)
MASKS = create_phantom_masks(HU)
LOBE_NAMES = ["upper_lobe_right", "middle_lobe_right", "lower_lobe_right", "upper_lobe_left", "lower_lobe_left"]


def create_image(canonical):
    """Place an array where `create_ct_datasets` places the phantom. A fourth axis holds channels."""
    image = sitk.GetImageFromArray(canonical[::-1], isVector=canonical.ndim == 4)
    image.SetSpacing((*PIXEL_MM[::-1], SLICE_SPACING_MM))
    image.SetOrigin((0, 0, 100 - (len(HU) - 1) * SLICE_SPACING_MM))
    return image


def write_mask(path, canonical, *segments):
    """Each of `segments` is the (name, layer, value) of a 3D Slicer segment."""
    image = create_image(canonical)
    for index, segment in enumerate(segments):
        for key, value in zip(("Name", "Layer", "LabelValue"), segment, strict=True):
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    sitk.WriteImage(image, path)
    return path


def relabel(labels, values):
    return np.array([0, *values], np.uint8)[labels]


@pytest.fixture(scope="module")
def scan():
    return convert_to_scan(create_ct_datasets(HU))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Ground-glass opacity", (LESIONS, Lesion.GROUND_GLASS)),
        ("GGO_2", (LESIONS, Lesion.GROUND_GLASS)),
        ("Lung consolidation", (LESIONS, Lesion.CONSOLIDATION)),
        ("GGO and consolidation", (LESIONS, Lesion.OPACITY)),
        ("left lung infection", (LESIONS, Lesion.OPACITY)),
        ("Lungs", (LUNGS, None)),
        ("LeftLung", (LUNGS, Lung.LEFT)),
        ("Lung_R", (LUNGS, Lung.RIGHT)),
        ("lung_upper_lobe_left", (LOBES, Lobe.LUL)),
        ("inferior lobe of right lung", (LOBES, Lobe.RLL)),
        ("Middle lobe", (LOBES, Lobe.RML)),
        ("LLL", (LOBES, Lobe.LLL)),
        ("pleural_effusion", (EFFUSION, 1)),
        ("pericardial_effusion", (OTHER_ANATOMY, None)),
        ("lung_vessels", (OTHER_ANATOMY, None)),
        ("lung nodule", (None, None)),
        ("Upper lobe", (None, None)),
        ("Segment_1", (None, None)),
        ("", (None, None)),
    ],
)
def test_segment_name_is_interpreted(name, expected):
    assert interpret_segment_name(name) == expected


def test_slicer_segments_are_typed_by_name(scan, tmp_path):
    swapped = relabel(MASKS[LESIONS], [2, 1])
    path = write_mask(tmp_path / "a.seg.nrrd", swapped, ("Consolidation", 0, 1), ("Ground glass", 0, 2))
    np.testing.assert_array_equal(read_aligned_labels(scan, path, LESIONS), MASKS[LESIONS])


def test_slicer_segments_with_default_names_keep_their_values(scan, tmp_path):
    path = write_mask(tmp_path / "a.seg.nrrd", MASKS[LESIONS], ("Segment_2", 0, 2), ("Segment_1", 0, 1))
    np.testing.assert_array_equal(read_aligned_labels(scan, path, LESIONS), MASKS[LESIONS])


@pytest.mark.parametrize("name", [LUNGS, LESIONS])
@pytest.mark.parametrize("is_layered", [True, False])
def test_one_slicer_file_gives_lungs_and_lesions(scan, tmp_path, name, is_layered):
    layers = np.stack([MASKS[LUNGS] > 0, MASKS[LESIONS] > 0], axis=-1).view(np.uint8)
    values, lesion = (layers, (1, 1)) if is_layered else (layers.sum(axis=-1, dtype=np.uint8), (0, 2))
    path = write_mask(tmp_path / "a.seg.nrrd", values, ("Lungs", 0, 1), ("Lesion", *lesion))
    np.testing.assert_array_equal(read_aligned_labels(scan, path, name) > 0, MASKS[name] > 0)


@pytest.mark.parametrize(
    ("names", "map_name", "message"),
    [
        (("Lungs", "Lesion"), None, "several label maps"),
        (("Segment_1", "Segment_2"), LESIONS, "overlap"),
        (("Segment_1", "Lesion"), LESIONS, "name of segment 1"),
        (("Lungs", "CANARY"), LESIONS, "None of its segments"),
    ],
)
def test_ambiguous_segments_are_rejected(tmp_path, names, map_name, message):
    layers = np.stack([MASKS[LUNGS] > 0, MASKS[LESIONS] > 0], axis=-1).view(np.uint8)
    path = write_mask(tmp_path / "a.seg.nrrd", layers, (names[0], 0, 1), (names[1], 1, 1))
    with pytest.raises(ScanError, match=message) as error:
        read_label_volume(path, map_name)
    assert "CANARY" not in str(error.value)


@pytest.mark.parametrize("layout", ["nrrd", "nifti", "channels first", "channels last", "softmax", "no background"])
def test_channels_are_classes(scan, tmp_path, layout):
    one_hot = np.eye(3, dtype=np.uint8)[MASKS[LESIONS]]
    source = one_hot[::-1]
    if layout == "nifti":
        nibabel.save(nibabel.Nifti1Image(source.transpose(2, 1, 0, 3), scan.grid.ras_affine), tmp_path / "a.nii")
        source = tmp_path / "a.nii"
    elif layout == "channels first":
        source = np.moveaxis(source, -1, 0)
    elif layout != "channels last":
        values = {"nrrd": one_hot, "softmax": 0.1 + 0.7 * one_hot, "no background": one_hot[..., 1:]}[layout]
        source = write_mask(tmp_path / "a.nrrd", values)
    np.testing.assert_array_equal(read_aligned_labels(scan, source, LESIONS), MASKS[LESIONS])


@pytest.mark.parametrize("peak", [0.2, 1.0])
@pytest.mark.parametrize("scale", [1.0, 255])
def test_probabilities_are_cut_at_one_half(peak, scale):
    y, x = np.ogrid[-1:1:96j, -1:1:96j]
    values = (peak * scale * np.exp(-20 * (x**2 + y**2))).astype(np.uint8 if scale == 255 else np.float32)
    np.testing.assert_array_equal(read_label_volume(values).native[0], values >= scale / 2)


@pytest.mark.parametrize("level", [76, 255])
def test_jpeg_mask_is_binary(tmp_path, level):
    expected = MASKS[LUNGS][0] > 0
    Image.fromarray(expected * np.uint8(level)).save(tmp_path / "a.jpg", quality=85)
    np.testing.assert_array_equal(read_label_volume(tmp_path / "a.jpg").native[0], expected)


def test_interpolated_binary_mask_is_thresholded():
    interpolated = ndimage.shift((MASKS[LESIONS] > 0).astype(np.float32), (0, 0.1, 0.1), order=3)
    np.testing.assert_array_equal(read_label_volume(interpolated).native, MASKS[LESIONS] > 0)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (ndimage.shift(MASKS[LESIONS].astype(np.float32), (0, 0.1, 0.1), order=1), "nearest-neighbour"),
        (np.where(MASKS[LESIONS], 4.5, -7.25), "logits"),
        (HU, "is a scan"),
        (HU + 1024, "is a scan"),
        ((HU[0] // 8 + 130).astype(np.uint8), "is a scan"),
        (np.stack([MASKS[LUNGS] > 0, MASKS[LESIONS] > 0], axis=-1), "channels overlap"),
        (np.stack([MASKS[LESIONS] > 0, MASKS[LESIONS] == 0], axis=-1), "not the background"),
    ],
)
def test_ambiguous_values_are_rejected(values, message):
    with pytest.raises(ScanError, match=message):
        read_label_volume(values)


@pytest.mark.parametrize("numbering", [(1, 2, 3, 4, 5), (3, 4, 5, 1, 2), (12, 13, 14, 10, 11), (4, 5, 6, 7, 8)])
def test_lobe_numbering_is_recognised(tmp_path, numbering):
    path = write_mask(tmp_path / "a.nii", relabel(MASKS[LOBES], numbering))
    np.testing.assert_array_equal(read_label_volume(path, LOBES).canonical, MASKS[LOBES])
    np.testing.assert_array_equal(read_label_volume(path, LUNGS).canonical, MASKS[LUNGS])


def test_lobe_numbering_is_recognised_after_lobectomy():
    lobes = MASKS[LOBES] * (MASKS[LOBES] != Lobe.RLL)
    np.testing.assert_array_equal(read_label_volume(relabel(lobes, (3, 4, 5, 1, 2)), LOBES).native, lobes)


@pytest.mark.parametrize("lobes", [MASKS[LOBES][..., ::-1], MASKS[LOBES][::-1], relabel(MASKS[LOBES], (1, 3, 5, 2, 4))])
def test_lobes_in_unknown_positions_are_rejected(tmp_path, lobes):
    with pytest.raises(ScanError, match="numbering"):
        read_label_volume(write_mask(tmp_path / "a.nii", lobes), LOBES)


@pytest.mark.parametrize("has_names", [False, True])
def test_other_organs_of_totalsegmentator_are_ignored(scan, tmp_path, has_names):
    numbering = (21, 22, 23, 24, 25) if has_names else (12, 13, 14, 10, 11)
    labels = np.where(HU > 0, np.uint8(51), relabel(MASKS[LOBES], numbering))
    image = nibabel.Nifti1Image(scan.grid.to_stored(labels).T, scan.grid.ras_affine)
    if has_names:
        names = {51: "heart", 5: "gallbladder"} | dict(zip(numbering, LOBE_NAMES, strict=True))
        table = "".join(f'<Label Key="{key}" Alpha="1"><![CDATA[{name}]]></Label>' for key, name in names.items())
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension(0, table.encode()))
    nibabel.save(image, tmp_path / "a.nii.gz")
    labels, map_name, _ = read_aligned_mask(scan, tmp_path / "a.nii.gz", LUNGS)
    assert map_name == LOBES
    np.testing.assert_array_equal(labels, MASKS[LOBES])


def test_directory_of_lobe_files_is_one_mask(scan, tmp_path):
    (directory := tmp_path / "p1/segmentations").mkdir(parents=True)
    for lobe, name in zip(Lobe, LOBE_NAMES, strict=True):
        write_mask(directory / f"lung_{name}.nii.gz", (MASKS[LOBES] == lobe).view(np.uint8))
    write_mask(directory / "liver.nii.gz", (HU > 0).view(np.uint8))
    assert [(mask.name, mask.path, mask.map_name) for mask in find_mask_files(tmp_path)] == [
        (("p1",), directory, LOBES)
    ]
    np.testing.assert_array_equal(merge_lobes(read_aligned_labels(scan, directory, LUNGS)), MASKS[LUNGS])
    (directory / "lung_middle_lobe_right.nii.gz").unlink()
    with pytest.raises(ScanError, match="each of the five lobes"):
        read_label_volume(directory, LUNGS)


def test_tiny_cropped_mask_is_placed(scan, tmp_path):
    sitk.WriteImage(create_image(MASKS[LESIONS])[10:20, 20:30, 3:9], tmp_path / "a.nrrd")
    expected = np.zeros_like(MASKS[LESIONS])
    expected[3:9, 20:30, 10:20] = MASKS[LESIONS][3:9, 20:30, 10:20]
    np.testing.assert_array_equal(read_aligned_labels(scan, tmp_path / "a.nrrd"), expected)


@pytest.mark.parametrize("missing_indices", [{1}, {10}, {4, 5, 6}, {5, 7, 9}, {1, 2, 8, 10}])
def test_each_slice_of_uneven_series_gets_mask_at_its_position(missing_indices):
    indices = [index for index in range(len(HU)) if index not in missing_indices]
    datasets, labels = (
        create_ct_datasets(HU),
        MASKS[LUNGS].clip(max=1) * np.arange(1, 13, dtype=np.uint8)[:, None, None],
    )
    scan = convert_to_scan([datasets[index] for index in indices])
    np.testing.assert_array_equal(read_aligned_labels(scan, create_image(labels)), labels[indices])
    own_mask = scan.grid.to_sitk_image(scan.grid.to_stored(labels[indices]))
    np.testing.assert_array_equal(read_aligned_labels(scan, own_mask), labels[indices])


@pytest.mark.parametrize("orientation", ["LAS", "RAI", "PSL"])
def test_mask_without_orientation_is_stored_like_its_scan(tmp_path, orientation):
    sitk.WriteImage(sitk.DICOMOrient(create_image(HU), orientation), tmp_path / "scan.nii")
    image = sitk.DICOMOrient(create_image(MASKS[LESIONS]), orientation)
    affine = np.diag([*image.GetSpacing(), 1])
    nibabel.save(nibabel.AnalyzeImage(sitk.GetArrayFromImage(image).T, affine), tmp_path / "mask.hdr")
    labels, _, is_orientation_assumed = read_aligned_mask(covidapp.read(tmp_path / "scan.nii"), tmp_path / "mask.hdr")
    np.testing.assert_array_equal(labels, MASKS[LESIONS])
    assert is_orientation_assumed


def test_dicom_image_is_rejected_as_scan(tmp_path):
    with pytest.raises(ScanError, match="is a scan"):
        read_label_volume(next(save_datasets(create_ct_datasets(HU[:1]), tmp_path).iterdir()))


@pytest.mark.parametrize(
    ("layout", "expected"),
    [("a.nii", True), ("a.nrrd", False), ("round origin.mha", True), ("pixdim", False), ("shear", False)],
)
def test_geometry_tells_whether_itk_accepts_input_with_its_mask(tmp_path, layout, expected):
    image, path = create_image(HU), tmp_path / (layout if "." in layout else "a.nii")
    image.SetOrigin((-171.5, 0, 0) if "round" in layout else (-171.7, -303.33, -1412.9))
    sitk.WriteImage(image, path)
    if "." not in layout:
        nifti = nibabel.load(path, mmap=False)
        nifti.header["srow_y"][2] = 0.6 * (layout == "shear")
        nifti.header["pixdim"][3] *= 1 + (layout == "pixdim")
        nibabel.save(nibabel.Nifti1Image(nifti.get_fdata(), None, nifti.header), path)
    scan = covidapp.read(path)
    write_nifti(MASKS[LUNGS], scan, tmp_path / "mask.nii.gz")
    write_nifti(scan.pixels, scan, tmp_path / "scan.nii.gz")
    assert scan.grid.matches_itk == expected
    # pyradiomics checks the geometry with this filter, which raises unless both images lie on one grid.
    statistics, image_path = sitk.LabelStatisticsImageFilter(), path if expected else tmp_path / "scan.nii.gz"
    statistics.Execute(sitk.ReadImage(image_path), sitk.ReadImage(tmp_path / "mask.nii.gz"))
    assert statistics.GetMean(1) == pytest.approx(HU[MASKS[LUNGS] == 1].mean())
