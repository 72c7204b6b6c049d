"""Fitted parameters of the watershed and the level set, which `python -m train classical` writes."""

import json
from dataclasses import dataclass
from pathlib import Path

PARAMETERS_PATH = Path(__file__).with_name("parameters.json")

# Logistic regression coefficients by feature name. `a*b` is a product of features, and `intercept` the constant.
Coefficients = dict[str, float]
Matrix = list[list[float]]


@dataclass(frozen=True)
class CtWatershedParameters:
    """Parameters of the CT watershed.

    Attributes
    ----------
    lung_marker_threshold, background_marker_threshold
        Relative densities, from air (0) to soft tissue (1).
    dense_lung_coefficients
        One regression for each pass of `pleura.compute_dense_lung_logits`.
    dense_lung_threshold
        The logit above which a pixel is added to the lungs.
    """

    lung_marker_threshold: float
    background_marker_threshold: float
    dense_lung_coefficients: list[Coefficients]
    dense_lung_threshold: float


@dataclass(frozen=True)
class PriorRegistration:
    """One pass of `lung_prior.compute_lung_logits`.

    Attributes
    ----------
    pose_regression
        Maps the previous pass's flattened poses, followed by a 1, to this pass's poses.
    coefficients
        The regression for the lung logit.
    """

    pose_regression: Matrix
    coefficients: Coefficients


@dataclass(frozen=True)
class RadiographWatershedParameters:
    """Parameters of the radiograph watershed.

    Attributes
    ----------
    lung_prior
        The probability of lung in normalized coordinates: the right lung's columns, then the left lung's.
    mean_poses
        The mean pose of each lung, as `lung_prior.compute_poses` defines it.
    passes
        The registration passes, in order.
    lung_marker_logit, background_marker_logit
        The lung logits that correspond to the default marker thresholds.
    """

    lung_prior: Matrix
    mean_poses: Matrix
    passes: list[PriorRegistration]
    lung_marker_logit: float
    background_marker_logit: float


@dataclass(frozen=True)
class SaliencyModel:
    """The level set's saliency for one modality.

    Attributes
    ----------
    healthy_atlas
        For radiographs, the mean equalized intensity of healthy lung within the lungs' box. None for CT.
    coefficients
        The regression on the features of `lesion_saliency`.
    logit_threshold
        The logit at which the saliency is half its maximum.
    peak_logit_threshold
        A region is a lesion only if it contains a logit above this.
    """

    healthy_atlas: Matrix | None
    coefficients: Coefficients
    logit_threshold: float
    peak_logit_threshold: float


@dataclass(frozen=True)
class FittedParameters:
    """The content of `parameters.json`."""

    ct_watershed: CtWatershedParameters
    radiograph_watershed: RadiographWatershedParameters
    ct_saliency: SaliencyModel
    radiograph_saliency: SaliencyModel


def load_parameters(path: Path) -> FittedParameters:
    """Read a parameter file, without pydantic, which is slow to import. A missing or unknown field is a `TypeError`."""
    document = json.loads(path.read_bytes())
    radiograph_watershed = document["radiograph_watershed"]
    passes = [PriorRegistration(**fields) for fields in radiograph_watershed.pop("passes")]
    return FittedParameters(
        ct_watershed=CtWatershedParameters(**document["ct_watershed"]),
        radiograph_watershed=RadiographWatershedParameters(**radiograph_watershed, passes=passes),
        ct_saliency=SaliencyModel(**document["ct_saliency"]),
        radiograph_saliency=SaliencyModel(**document["radiograph_saliency"]),
    )


FITTED_PARAMETERS = load_parameters(PARAMETERS_PATH)
