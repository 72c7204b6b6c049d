import csv
import io

import numpy as np
from PIL import Image

from covidapp.cli import main


def test_score_pairs_masks_by_name_and_reports_unpaired_ones(tmp_path, capsys):
    mask = np.zeros((40, 40), np.uint8)
    mask[10:30, 10:30] = 1
    for name, values in {"a/x.png": mask, "b/X.BMP": 255 * np.roll(mask, 10, axis=1), "a/unpaired.png": mask}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(values).save(tmp_path / name)
    assert main(["score", str(tmp_path / "a"), str(tmp_path / "b")]) == 1
    unpaired, pair, *_ = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert pair["dice"] == "0.5"
    assert pair["msd"] == "10.0"
    assert pair["distance_unit"] == "pixels"
    assert "no reference" in unpaired["message"]
