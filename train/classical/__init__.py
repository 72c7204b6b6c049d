"""Fitting of the methods that have no neural network."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from covidapp.core.labels import ETIOLOGIES, Modality
from covidapp.errors import DataError
from covidapp.methods.parameters import FITTED_PARAMETERS, PARAMETERS_PATH, FittedParameters
from covidapp.models.weights import ModelRegistry
from train.classical.level_set import fit_saliency_model
from train.classical.samples import Sample, load_sample, select_records
from train.classical.watershed import fit_ct_watershed, fit_radiograph_watershed
from train.data.dataset import DatasetRecord

# Images per source, by split.
SAMPLE_COUNTS = {"train": 80, "val": 50}
# The same for radiographs with an annotated lung mask, which few sources have.
LUNG_SAMPLE_COUNTS = {"train": 500, "val": 130}
# The same for radiographs with a lesion mask. One source has them, and five have healthy films.
LESION_SAMPLE_COUNTS = {"train": 400, "val": 150}


def fit_classical_methods(
    records: Sequence[DatasetRecord], registry: ModelRegistry, output_path: Path = PARAMETERS_PATH
) -> FittedParameters:
    """Fit the parameters on the `train` and `val` records, and write them.

    Parameters
    ----------
    records
        CT slices and radiographs. Those of other splits are not read.
    registry
        Its U-Nets supply the masks that `records` lack.
    output_path
        The JSON file. The default is the one that the package loads on import.

    Returns
    -------
    The fitted parameters.

    Raises
    ------
    DataError
        If `train` or `val` has no CT slice, no radiograph with a lung mask, no healthy image or no lesion.
    """

    def load_splits(
        candidates: Sequence[DatasetRecord], modality: Modality, counts: dict[str, int], *, is_required: bool = True
    ) -> list[list[Sample]]:
        selections = {split: select_records(candidates, modality, split, count) for split, count in counts.items()}
        for split, selected in selections.items():
            if is_required and not selected:
                raise DataError(f"The {split} split has no usable {modality} images. X-rays need both masks.")
        return [[load_sample(record, registry) for record in selected] for selected in selections.values()]

    lung_train, lung_val = load_splits(
        [record for record in records if record.lung_path], Modality.XRAY, LUNG_SAMPLE_COUNTS
    )
    ct_train, ct_val = load_splits(records, Modality.CT, SAMPLE_COUNTS)
    healthy_train, healthy_val = load_splits([r for r in records if r.label == "normal"], Modality.XRAY, SAMPLE_COUNTS)
    ill_records = [record for record in records if record.lesion_path and record.label != "normal"]
    ill_train, ill_val = load_splits(ill_records, Modality.XRAY, LESION_SAMPLE_COUNTS)
    unannotated = [r for r in records if r.label in ETIOLOGIES and not (r.lesion_path or r.lung_path)]
    # Without the ill of the other sources, the regression would tell the sources apart.
    unannotated_train, unannotated_val = load_splits(unannotated, Modality.XRAY, SAMPLE_COUNTS, is_required=False)
    parameters = FittedParameters(
        ct_watershed=fit_ct_watershed(ct_train, ct_val, FITTED_PARAMETERS),
        radiograph_watershed=fit_radiograph_watershed(lung_train, lung_val, FITTED_PARAMETERS),
        ct_saliency=fit_saliency_model(ct_train, ct_val, Modality.CT),
        radiograph_saliency=fit_saliency_model(
            healthy_train + ill_train + unannotated_train, healthy_val + ill_val + unannotated_val, Modality.XRAY
        ),
    )
    output_path.write_text(format_parameters(parameters), encoding="utf-8")
    return parameters


def format_parameters(parameters: FittedParameters) -> str:
    """Return `parameters` as JSON with one line for each matrix row."""
    text = json.dumps(asdict(parameters), indent=1)
    return re.sub(r"\[[-+\d\s.,e]+\]", lambda row: json.dumps(json.loads(row[0])), text) + "\n"
