"""Normalisation of case IDs, so that different spellings of one ID denote one patient."""

import re
import unicodedata
from collections import Counter, defaultdict

from qulymph.errors import raise_all

MISSING_VALUE = re.compile(r"#?n/?a|nan|null|[-–—?]+|#[a-z/0]+[!?]", re.IGNORECASE)
"""What R, pandas, spreadsheets and people write into an empty cell."""
_INNER_SEPARATOR = re.compile(r"(?<=[^\W_])[-−_./\\: ]+(?=[^\W_])")
_LETTER_DIGIT_BOUNDARY = re.compile(r"(?<=\d)-(?=\D)|(?<=\D)-(?=\d)")
_INTEGER_AS_FLOAT = re.compile(r"(\d+)[.,]0{1,2}")  # Three zeros follow a thousands separator.
_SCIENTIFIC_NOTATION = re.compile(r"\d[.,]\d+e\+\d+", re.IGNORECASE)
_TOKEN = re.compile(r"\d+|[^\W\d_]+")


def _clean_id(case_id: str) -> str:
    """Return the ID without invisible characters and repeated spaces; '' for a placeholder."""
    normalized = unicodedata.normalize("NFKC", case_id)
    visible = "".join(char for char in normalized if unicodedata.category(char) != "Cf")
    cleaned = " ".join(visible.split())
    is_missing = MISSING_VALUE.fullmatch(cleaned) or cleaned.casefold() in ("none", "unknown")
    return "" if is_missing else cleaned


def _get_canonical_key(case_id: str) -> str:
    """Return a key that only spellings of one ID share: 1-11 and 11-1 keep their boundaries."""
    folded = case_id.casefold()
    key = "".join("-" if unicodedata.category(char) == "Pd" else char for char in folded)
    key = key.rstrip(".\0")
    if match := _INTEGER_AS_FLOAT.fullmatch(key):
        return match[1]
    return _LETTER_DIGIT_BOUNDARY.sub("", _INNER_SEPARATOR.sub("-", key))


def _split_tokens(key: str) -> tuple[str, ...]:
    """Return the runs of letters and of digits, without accents, symbols and leading zeros."""
    decomposed = unicodedata.normalize("NFD", key)
    unaccented = "".join(char for char in decomposed if not unicodedata.combining(char))
    return tuple(token.lstrip("0") for token in _TOKEN.findall(unaccented)) or (key,)


def is_rounded_id(case_id: str) -> bool:
    """Return whether a spreadsheet has converted the ID to scientific notation."""
    return bool(_SCIENTIFIC_NOTATION.fullmatch(case_id))


def describe_rounded_id(case_id: str, location: str) -> str:
    """Return the error message for a table's rounded `case_id`, beginning with `location`."""
    return (
        f"{location} has the case {case_id}, which a spreadsheet has rounded; "
        "format the column as text and enter the cases again."
    )


def unify_case_ids(case_ids: list[str]) -> list[str]:
    """Return each ID in its most frequent spelling; '' stands for no ID.

    Letter case, Unicode form, the choice of separator and a trailing ".0" do not distinguish IDs.
    """
    cleaned = list(map(_clean_id, case_ids))
    keys = {case_id: _get_canonical_key(case_id) for case_id in set(cleaned)}
    spellings = {"": ""}
    for case_id, _ in Counter(cleaned).most_common():
        spellings.setdefault(keys[case_id], case_id)
    return [spellings[keys[case_id]] for case_id in cleaned]


def find_ambiguous_ids(unified_ids: list[str]) -> dict[str, list[str]]:
    """Map each ID that may denote the same patient as another to the sorted group of such IDs.

    They differ only in leading zeros, accents or symbols, or one omits the other's separators.
    """
    keys = {case_id: _get_canonical_key(case_id) for case_id in sorted(set(unified_ids) - {""})}
    ids_by_tokens = defaultdict(list)
    for case_id, key in keys.items():
        ids_by_tokens[_split_tokens(key)].append(case_id)
    groups: dict[str, list[str]] = {}
    for key in keys.values():
        similar = ids_by_tokens[_split_tokens(key)]
        unseparated = ids_by_tokens[_split_tokens(key.replace("-", ""))]
        group = {linked for other in similar + unseparated for linked in groups.get(other, [other])}
        if len(group) > 1:
            groups |= dict.fromkeys(group, sorted(group))
    return groups


def describe_ambiguity(group: list[str]) -> str:
    """Return the error message for a `group` from `find_ambiguous_ids`."""
    return (
        f"The cases {' and '.join(group)} may be one patient; "
        "spell them identically if they are, or else rename one."
    )


def require_unambiguous_ids(case_ids: list[str]) -> list[str]:
    """Return `unify_case_ids(case_ids)`, or raise an error with all ambiguous IDs."""
    unified_ids = unify_case_ids(case_ids)
    raise_all([describe_ambiguity(group) for group in find_ambiguous_ids(unified_ids).values()])
    return unified_ids


def merge_similar_ids(case_ids: list[str]) -> list[str]:
    """Return one ID for all that may denote one patient, where a wrong merge is harmless."""
    unified_ids = unify_case_ids(case_ids)
    groups = find_ambiguous_ids(unified_ids)
    return [groups.get(case_id, [case_id])[0] for case_id in unified_ids]
