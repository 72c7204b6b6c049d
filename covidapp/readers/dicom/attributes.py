"""Fast access to the attributes of many DICOM files, most of which have the same values."""

from collections.abc import Hashable
from functools import cache
from typing import Any

from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset
from pydicom.tag import BaseTag, Tag

# Converted values by the bytes and the encoding of their element. It holds patient fields, so do not keep it.
ValueCache = dict[Hashable, Any]


class CachedAttributes:
    """The values of one dataset. pydicom takes ten times as long to convert an element as a lookup in the cache."""

    def __init__(self, dataset: Dataset, value_cache: ValueCache) -> None:
        self._dataset, self._value_cache = dataset, value_cache
        self._elements = dict(dataset.items())
        self._character_set = str(dataset.original_character_set)

    def __contains__(self, keyword: str) -> bool:
        return _get_tag(keyword) in self._elements

    def get(self, keyword: str, default: Any = None) -> Any:
        """Like `Dataset.get`, for an attribute whose VR is not ambiguous. The result is shared: do not modify it."""
        element = self._elements.get(_get_tag(keyword))
        if not isinstance(element, RawDataElement):
            return default if element is None else element.value
        key = keyword, element.VR, element.value, element.is_implicit_VR, element.is_little_endian, self._character_set
        if key not in self._value_cache:
            self._value_cache[key] = self._dataset[element.tag].value
        return self._value_cache[key]


@cache
def _get_tag(keyword: str) -> BaseTag:
    return Tag(keyword)
