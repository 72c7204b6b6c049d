"""The user-facing descriptions and citations of the methods, severity scales and datasets."""

from typing import NamedTuple

from covidapp.pipeline.options import ROLES, Options

TWO_PATH_PAPER = (
    "Ranjbarzadeh et al., “Lung Infection Segmentation for COVID-19 Pneumonia Based on a Cascade Convolutional "
    "Network from CT Images”, BioMed Research International 2021, 5544742"
)
FOUR_BLOCK_PAPER = "El-Shafai et al., “An Efficient CNN-Based Automated Diagnosis Framework from COVID-19 CT Images”"
LIGHT_PAPER = (
    "“Novel Light Convolutional Neural Network for COVID Detection with Watershed Based Region Growing Segmentation”"
)


class Term(NamedTuple):
    title: str
    description: str


ROLE_TERMS = {
    "segmenter": Term("Lesions", "What outlines the lesions."),
    "classifier": Term("Class", "What gives the verdict."),
    "lungs": Term("Lungs", "What outlines the lungs."),
}
_METHODS = {
    "unet": Term("U-Net", "Our own network, and the most accurate."),
    "two-path": Term("Two-path CNN", "A published network that judges each pixel by two patches. CT only."),
    "saliency": Term(
        "Saliency level set", "A published contour that closes around salient parts. Its saliency is fitted to data."
    ),
    "watershed": Term("Watershed", "A published flooding from markers, which are fitted to data."),
    "default": Term("Default classifier", "Our own network, weighed with the U-Net's lesions."),
    "four-block": Term("Four-block CNN", "A small published network. CT only."),
    "light": Term("Light CNN", "A small published network. On CT it only tells COVID-19 from all else."),
}
# By `Severity.scale`, and the 25-point score.
SCALE_DESCRIPTIONS = {
    "CT": "CT-0 to CT-4 grades the worse lung: none, then up to 25, 50, 75 and 100% involved (Morozov et al. 2020).",
    "RALE": "RALE, simplified: each lung gets 0 for none, then 1 to 4 for up to 25, 50, 75 and 100% involved, and "
    "the two are added (Wong et al. 2020).",
    "25": "The lobe score adds 0 to 5 points for each lobe: none, under 5, up to 25, under 50, up to 75 and above "
    "75% involved (Pan et al. 2020).",
}
# By the name of a method or a scale.
PAPERS = {
    "two-path": TWO_PATH_PAPER,
    "four-block": FOUR_BLOCK_PAPER,
    "saliency": FOUR_BLOCK_PAPER,
    "light": LIGHT_PAPER,
    "watershed": LIGHT_PAPER,
    "CT": "Morozov et al., “MosMedData: Chest CT Scans With COVID-19 Related Findings Dataset”, 2020, arXiv:2005.06465",
    "RALE": "Wong et al., “Frequency and Distribution of Chest Radiographic Findings in Patients Positive for "
    "COVID-19”, Radiology 2020, 296(2):E72–E78",
    "25": "Pan et al., “Time Course of Lung Changes at Chest CT during Recovery from Coronavirus Disease 2019 "
    "(COVID-19)”, Radiology 2020, 295:715–721",
}
# By the sources' names in the weights manifest.
DATASET_CITATIONS = {
    "ccii": "CC-CCII (Zhang et al. 2020)",
    "coronacases": "COVID-19-CT-Seg (Ma et al. 2021)",
    "radiopaedia": "MedSeg",
    "sirm": "MedSeg",
    "sao-paulo": "the Sao Paulo CT set (Soares et al. 2020)",
    "per-covid-19": "Per-COVID-19 (Bougourzi et al. 2021)",
    "lctsc": "LCTSC (Yang et al. 2017)",
    "nsclc": "NSCLC-Radiomics with PleThora (Aerts et al. 2014; Kiser et al. 2020)",
    "iq-oth": "IQ-OTH/NCCD (Alyasriy and Al-Huseiny)",
    "covid-qu-ex": "COVID-QU-Ex (Tahir et al. 2021)",
    "rsna": "the RSNA Pneumonia Detection Challenge (Shih et al. 2019)",
    "nih": "ChestX-ray14 (Wang et al. 2017)",
    "covidgr": "COVIDGR (Tabik et al. 2020)",
    "indiana": "the Indiana University set of Open-i (Demner-Fushman et al. 2016)",
    "tbx11k": "TBX11K (Liu et al. 2020)",
}


def get_method_term(name: str) -> Term:
    """Return the title and description of the method `name`, or a generic one for a user's model."""
    return _METHODS.get(name, Term(name, "A model of these weights."))


def list_non_default_methods(options: Options) -> list[str]:
    """Return each method in `options` that is not the default, formatted as "Lesions: Two-path CNN"."""
    return [
        f"{ROLE_TERMS[role].title}: {get_method_term(getattr(options, role)).title}"
        for role in ROLES
        if getattr(options, role) != getattr(Options, role)
    ]
