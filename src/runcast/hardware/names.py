"""Devices' names, as systems and people print them."""

import re
from functools import lru_cache

_BRANDS = re.compile(r"^((nvidia|geforce|tesla|amd|instinct|radeon|intel|apple|aws|sifive|deepcomputing)[\W_]*)+")
# What a system prints around a model's name, and what stands in its place.
_DECORATIONS = (
    (r"\((r|tm)\)|[®™]", " "),
    (r"^\d+th gen ", ""),
    (r"( cpu)? ?@ ?[\d.]+ ?ghz", ""),
    (r"\bcpu (?=[a-z]?\d)", ""),
    (r" (with|w/) radeon[\w ]*", ""),
    (r" model b\b| rev \d\.\d$| developer kit$", ""),
    (r"(\d+)[ -]cores?[ -]gpu", r"\1c"),
    (r" (\d+|six|eight)-cores?( processor)?$| processor$| graphics$", ""),
    (r"\b(laptop gpu|mobile)$", "laptop"),
    (r"\bryzen (?=threadripper)|[ -]plus\b", ""),
)
_LONGEST_NAME = 200


def plain_name(name: str) -> str:
    """In lower case, and without trade marks, clocks and counts of cores."""
    plain = " ".join(name[:_LONGEST_NAME].casefold().split())
    if " " not in plain and "plus" not in plain:
        return plain
    for pattern, replacement in _DECORATIONS:
        plain = " ".join(re.sub(pattern, replacement, plain).split())
    return plain


@lru_cache(maxsize=4096)
def name_key(name: str) -> str:
    """What is left of a name when case, spacing, brand and decorations are ignored."""
    return re.sub(r"[\W_]+", "", _BRANDS.sub("", plain_name(name))) or name
