"""Directories in the format of `analyze`, with given results and without running a model."""

import numpy as np
from PIL import Image

from covidapp.export.table import list_columns, write_csv

SIDE = 40
PROBABILITIES = {
    "normal": (0.9, 0.05, 0.05),
    "uncertain": (0.6, 0.2, 0.2),
    "abnormal": (0.1, 0.3, 0.6),
    "covid": (0.02, 0.08, 0.9),
}


def create_box_mask(width):
    """Create a mask of 20 rows and `width` columns. The lungs have a `width` of 20."""
    mask = np.zeros((SIDE, SIDE), np.uint8)
    mask[10:30, 10 : 10 + width] = 1
    return mask


def save_mask(mask, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(mask).save(path)


def write_results(directory, cases):
    """`cases` maps a name to its verdict, or None if refused, then the lesion's width and any other cells."""
    directory.mkdir(parents=True)
    rows = []
    for index, (name, (verdict, width, *cells)) in enumerate(cases.items()):
        row = {"input": f"scans/{name}.png", "case": f"case{index}", "status": "refused", "message": "It is empty."}
        if verdict:
            row |= {"status": "ok", "message": "", "modality": "xray", "slices": 1, "verdict": verdict}
            row |= dict(zip(("p_normal", "p_pneumonia", "p_covid"), PROBABILITIES[verdict], strict=True))
            row |= {"involvement_pct": 5 * width, "severity": f"RALE {round(width * 0.4)}/8"}
            case_directory = directory / row["case"]
            save_mask(create_box_mask(20), case_directory / "lungs.png")
            save_mask(create_box_mask(width), case_directory / "lesions.png")
            save_mask(create_box_mask(5), case_directory / "overlay.jpg")
            (case_directory / "result.json").write_text("{}")
            (case_directory / "report.html").touch()
        rows.append(row | dict(*cells))
    write_csv(rows, list_columns(), directory / "results.csv")
    return directory
