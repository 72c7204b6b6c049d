"""Migrating the weights manifests of earlier releases to the current format."""

from typing import Any

Document = dict[str, Any]


def migrate_manifest(document: Document) -> Document:
    """Return the parsed manifest.json in the current format. A document of an unknown format is returned as it is."""
    while migrate := _MIGRATIONS.get(document["format"]):
        document = migrate(document)
    return document


def _migrate_format_1(document: Document) -> Document:
    results = dict(document["figures"])
    known_limitations = results.pop("limits", [])
    for model in document["models"]:
        if model["calibration"]:
            # Format 1 had no coefficient for bilaterality.
            model["calibration"]["type"].append(0.0)
        else:
            # An absent calibration was an empty object.
            model["calibration"] = None
    return document | {"format": 2, "limits": known_limitations, "figures": results}


def _migrate_format_2(document: Document) -> Document:
    """Its formatted results name neither their sources nor their patients, so they cannot become measurements."""
    for model in document["models"]:
        # These U-Nets need the thresholds that were constants, or were fitted after training.
        thresholds = {"effusion": [-2.0, -2.0]} if "effusion" in model["spec"]["classes"] else {}
        if low_threshold := model.pop("faint_edge", 0):
            thresholds["lesion"] = [low_threshold, 0.0]
        model["logit_thresholds"] = thresholds
        model["calibration"] = model["calibration"] and _migrate_calibration(model["calibration"])
    return document | {"format": 3, "figures": {"legacy": document["figures"]}}


def _migrate_calibration(stored: Document) -> Document:
    """Every verdict stays the same. `least_covid` only moved probability between the two types, and is dropped."""
    rule = {
        "etiology_coefficients": [*stored["type"], 0.0, 0.0, 0.0, 0.0],
        "normal_threshold": stored["normal_below"],
        "opacity_threshold": stored["pattern_from"],
        "class_thresholds": {name: value for name, value in stored["named_from"].items() if value <= 1},
    }
    # Format 2 had no coefficient for the opacity logit, and of the lesions' pattern only for bilaterality.
    return {
        "image": rule | {"opacity_coefficients": stored["pattern"] and [*stored["pattern"], 0.0]},
        "volume": rule | {"opacity_coefficients": stored["study_pattern"] and [*stored["study_pattern"], 0.0]},
        "involvement_offset_pct": 0.2,
        "segmenter": stored.get("segmenter", "unet"),
        "min_pneumonia_logit": stored.get("named_from_ill"),
    }


_MIGRATIONS = {1: _migrate_format_1, 2: _migrate_format_2}
