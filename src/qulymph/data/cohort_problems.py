"""Problems in a cohort, collected so that the user sees all of them at once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from qulymph.data.case_ids import (
    describe_ambiguity,
    find_ambiguous_ids,
    is_rounded_id,
    unify_case_ids,
)
from qulymph.data.cohort_table import normalise_labels

_MAX_LISTED_NAMES = 8


class Problem(msgspec.Struct, rename="camel", frozen=True):
    """A message for the user, and the cells of the cohort table that it concerns."""

    message: str
    is_error: bool
    """An error prevents the work from starting; a warning does not."""
    entry_ids: list[str] = msgspec.field(default_factory=list)
    column: str = ""


class SampleLabels(NamedTuple):
    """The labels of a project image, or of an area in it."""

    entry_id: str
    name: str
    diagnosis: str
    case: str
    site: str


def format_names(names: Sequence[str]) -> str:
    """Return the first names, separated by commas, and the count of the others."""
    omitted_count = len(names) - _MAX_LISTED_NAMES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by the singular or the regular plural of `noun`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def unify_labels(samples: Sequence[SampleLabels]) -> list[SampleLabels]:
    """Return `samples` with one spelling of each label, without rejecting ambiguous cases."""
    diagnoses = normalise_labels([sample.diagnosis for sample in samples])
    cases = unify_case_ids([sample.case for sample in samples])
    sites = normalise_labels([sample.site for sample in samples])
    return [
        SampleLabels(sample.entry_id, sample.name, *labels)
        for sample, *labels in zip(samples, diagnoses, cases, sites, strict=True)
    ]


def count_cases(samples: Sequence[SampleLabels]) -> dict[str, int]:
    """Return the case count of each diagnosis. A sample without a case is a case of its own."""
    cases = defaultdict(set)
    for sample in samples:
        cases[sample.diagnosis].add(sample.case or (sample.entry_id, sample.name))
    return {diagnosis: len(cases[diagnosis]) for diagnosis in sorted(cases)}


def _create_problem(
    message: str, samples: Sequence[SampleLabels], column: str, is_error: bool
) -> Problem:
    entry_ids = list(dict.fromkeys(sample.entry_id for sample in samples))
    return Problem(message, is_error, entry_ids, column)


def find_case_id_problems(samples: Sequence[SampleLabels], is_error: bool) -> list[Problem]:
    """Return the ambiguous and the rounded case IDs in the result of `unify_labels`."""
    groups = find_ambiguous_ids([sample.case for sample in samples])
    problems = []
    for group in sorted({tuple(group) for group in groups.values()}):
        members = [sample for sample in samples if sample.case in group]
        problems.append(_create_problem(describe_ambiguity(list(group)), members, "case", is_error))
    if rounded := [sample for sample in samples if is_rounded_id(sample.case)]:
        names = format_names([sample.name for sample in rounded])
        message = f"A spreadsheet has rounded the case of {names}; enter it again."
        problems.append(_create_problem(message, rounded, "case", is_error))
    return problems


def find_label_warnings(samples: Sequence[SampleLabels]) -> list[Problem]:
    """Return the labels that make accuracy misleading. `samples` are unified and diagnosed."""
    problems = []
    if without_case := [sample for sample in samples if not sample.case]:
        message = (
            f"No case: {format_names([sample.name for sample in without_case])}. Each is taken as "
            "a different patient; if a patient gave several, the accuracy will be too high."
        )
        problems.append(_create_problem(message, without_case, "case", is_error=False))
    samples_by_case = defaultdict(list)
    diagnoses_by_site = defaultdict(set)
    for sample in samples:
        samples_by_case[sample.case].append(sample)
        diagnoses_by_site[sample.site].add(sample.diagnosis)
    for case, members in samples_by_case.items():
        diagnoses = sorted({sample.diagnosis for sample in members})
        if case and len(diagnoses) > 1:
            message = f"The case {case} has the diagnoses {' and '.join(diagnoses)}; check both."
            problems.append(_create_problem(message, members, "diagnosis", is_error=False))
    diagnoses_by_site.pop("", None)
    site_diagnoses = diagnoses_by_site.values()
    if len(set().union(*site_diagnoses)) > 1 and all(len(names) == 1 for names in site_diagnoses):
        message = (
            "Each site has a single diagnosis, so a model can learn the site's stain in place of "
            "the disease; add other diagnoses from the same sites."
        )
        problems.append(Problem(message, is_error=False))
    return problems
