"""What a segment's name means, such as 3D Slicer's "Ground glass" or TotalSegmentator's "lung_upper_lobe_left"."""

import re
from typing import NamedTuple

from covidapp.core.labels import EFFUSION, LESIONS, LOBES, LUNGS, Effusion, Label, Lesion, Lobe, Lung

# In place of a map name: a structure that is known to belong to no label map.
OTHER_ANATOMY = "other anatomy"

_LESION_PATTERNS = {
    Lesion.GROUND_GLASS: r"ground ?glass|\bggos?\b",
    Lesion.CONSOLIDATION: r"consolid",
    Lesion.OPACITY: r"lesion|infect|opacit|infiltrat|pneumoni|covid|crazy paving",
}
_OTHER_ANATOMY = re.compile(
    r"\b(background|body|skin|heart|mediastin|trachea|airway|bronch(us|i|ia)\b|vessel|arter|vein|aorta|esophag|liver"
    r"|spleen|kidney|stomach|bone|ribs?\b|vertebra|spin|pericardi)"
)
_DEFAULT_NAME = re.compile(r"((segment|segmentation|seg|label|mask|roi|region|class) ?)*")
_SIDE_WORDS = {"right": Lung.RIGHT, "r": Lung.RIGHT, "left": Lung.LEFT, "l": Lung.LEFT}
# The first letter of a lobe's level in its abbreviation.
_LEVEL_WORDS = {"upper": "u", "superior": "u", "middle": "m", "lower": "l", "inferior": "l"}
# Words that may accompany a lung's or a lobe's name. Any other, as in "lung nodule", makes it another structure.
_FILLER_WORDS = {"lung", "lungs", "lobe", "of", "both", "whole", "mask", "seg", "segment", "estimated", "own"}


class SegmentMeaning(NamedTuple):
    """`map_name` is None for an unknown name. `label` is None for that too, and for a lung of unstated side."""

    map_name: str | None = None
    label: Label | None = None


def interpret_segment_name(name: str) -> SegmentMeaning:
    """Return the label map and the label that `name` stands for. Letter case, separators and numbers are ignored."""
    words = _split_words(name)
    text = " ".join(words)
    if _OTHER_ANATOMY.search(text):
        return SegmentMeaning(OTHER_ANATOMY)
    if "effusion" in text:
        return SegmentMeaning(EFFUSION, Effusion.EFFUSION)
    if lesion_types := [label for label, pattern in _LESION_PATTERNS.items() if re.search(pattern, text)]:
        is_mixed = set(lesion_types) >= {Lesion.GROUND_GLASS, Lesion.CONSOLIDATION}
        return SegmentMeaning(LESIONS, Lesion.OPACITY if is_mixed else lesion_types[0])
    sides = {_SIDE_WORDS[word] for word in words if word in _SIDE_WORDS}
    side = sides.pop() if len(sides) == 1 else None
    other_words = [_LEVEL_WORDS.get(word, word) for word in words if word not in {*_FILLER_WORDS, *_SIDE_WORDS}]
    if not other_words:
        return SegmentMeaning(LUNGS, side) if "lung" in text else SegmentMeaning()
    # Only the right lung has a middle lobe.
    side = side or (Lung.RIGHT if other_words == ["m"] else None)
    abbreviation = f"{side.key[0]}{other_words[0]}l" if side and len(other_words[0]) == 1 else other_words[0]
    lobes = [lobe for lobe in Lobe if lobe.key == abbreviation and len(other_words) == 1]
    return SegmentMeaning(LOBES, lobes[0]) if lobes else SegmentMeaning()


def is_default_name(name: str) -> bool:
    """Whether `name` is empty or one that an editor assigns, such as "Segment_1"."""
    return _DEFAULT_NAME.fullmatch(" ".join(_split_words(name))) is not None


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
