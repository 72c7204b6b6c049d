"""Real validation images with their annotators' masks."""

import csv

import numpy as np
from PIL import Image

MAX_IMAGE_COUNT = 12


def load_annotated_images(directory, *mask_columns, max_count=MAX_IMAGE_COUNT, **expected_cells):
    """Return (image, *boolean masks) for evenly spaced `val` rows that have `mask_columns` and `expected_cells`."""
    with (directory / "manifest.csv").open(newline="") as file:
        rows = [
            row
            for row in csv.DictReader(file)
            if {"split": "val", **expected_cells}.items() <= row.items() and all(row[name] for name in mask_columns)
        ]

    def read_array(relative_path):
        with Image.open(directory / relative_path) as image:
            return np.array(image)

    return [
        (read_array(row["image"]), *(read_array(row[name]) > 0 for name in mask_columns))
        for row in rows[:: len(rows) // max_count + 1]
    ]
