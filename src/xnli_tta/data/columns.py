"""Mapping of a file's column names to roles, such as `text` and `label`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from xnli_tta.errors import InputError
from xnli_tta.options import CommaList, split_list

PAIR_COLUMNS = ("premise", "hypothesis")
SINGLE_COLUMNS = ("text",)

# In order of precedence, for a file that has several names of one role.
DEFAULT_COLUMN_NAMES = {
    "premise": ("premise", "sentence1", "sentence_1"),
    "hypothesis": ("hypothesis", "sentence2", "sentence_2", "hypo"),
    "text": ("text", "sentence"),
    "label": ("gold_label", "label", "labels", "category", "class", "target"),
    "language": ("lang_abv", "language", "lang"),
    "id": ("id", "pairid", "pair_id", "index_id", "idx"),
    "group": ("group",),
    "pair_id": ("pairid", "pair_id"),
    "prompt_id": ("promptid", "prompt_id"),
    "format_version": ("format_version",),
    "view": ("view",),
    "view_language": ("view_language",),
    "source_premise": ("source_premise",),
    "source_hypothesis": ("source_hypothesis",),
    "source_text": ("source_text",),
}
MAPPABLE_ROLES = (*PAIR_COLUMNS, *SINGLE_COLUMNS, "label", "language", "id", "group")
OPTIONAL_ROLES = ("label", "language", "id", "group")
NO_COLUMN = ("", "none")  # as in --data.columns group=none
AMBIGUOUS_LABEL_NAMES = ("category", "class", "target")  # these may be metadata rather than the label
ALL_DEFAULT_COLUMN_NAMES = frozenset(name for names in DEFAULT_COLUMN_NAMES.values() for name in names)
VIEW_COLUMN = re.compile(r"(premise|hypothesis|text)_([a-z]{2})")


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def get_text_columns(roles: Iterable[str]) -> list[str]:
    """Return the pair columns or the single text column, or an empty list if `roles` has neither."""
    role_set = set(roles)
    for columns in (PAIR_COLUMNS, SINGLE_COLUMNS):
        if role_set.issuperset(columns):
            return list(columns)
    return []


def is_official_xnli(roles: Iterable[str]) -> bool:
    """Return True for the official XNLI layout, whose pair and prompt ids are shared across languages."""
    return {"language", "pair_id", "prompt_id"} <= set(roles)


@dataclass(frozen=True)
class ColumnMapping:
    """The default column names, overridden by `--data.columns`."""

    mapped: dict[str, str] = field(default_factory=dict)  # normalized column names, by role
    allow_missing: bool = False  # if a mapped column is absent from one of several files, use the default name
    ignored: tuple[str, ...] = ()  # roles that are not read
    labelled: bool = False  # the label column is used, so it must be unambiguous

    @classmethod
    def from_flag(cls, value: CommaList | None, allow_missing: bool = False) -> ColumnMapping:
        names_by_role = {}
        ignored_roles = []
        for item in split_list(value):
            role, separator, name = (normalize_column_name(part) for part in item.partition("="))
            if separator and role in OPTIONAL_ROLES and name in NO_COLUMN:
                ignored_roles.append(role)
            elif role in MAPPABLE_ROLES and name:
                names_by_role[role] = name
            else:
                raise InputError(
                    f"--data.columns: {item!r} is not ROLE=COLUMN, with a role in {', '.join(MAPPABLE_ROLES)}. "
                    "Pass, for example, text=body."
                )
        return cls(names_by_role, allow_missing, tuple(ignored_roles))

    def may_have_role(self, column_name: str) -> bool:
        name = normalize_column_name(column_name)
        return name in ALL_DEFAULT_COLUMN_NAMES or name in self.mapped.values() or bool(VIEW_COLUMN.fullmatch(name))

    def find_mapped_roles(self, header: Sequence[str]) -> dict[str, int]:
        names = [normalize_column_name(name) for name in header]
        return {role: names.index(name) for role, name in self.mapped.items() if name in names}

    def find_roles(self, header: Sequence[str]) -> dict[str, int]:
        """Return the column index of each role in `header`."""
        names = [normalize_column_name(name) for name in header]
        roles = self.find_mapped_roles(header)
        for role, default_names in DEFAULT_COLUMN_NAMES.items():
            if role in self.mapped or (role in PAIR_COLUMNS and "text" in self.mapped):
                continue
            candidates = [name for name in default_names if name in names and name not in self.mapped.values()]
            if candidates:
                roles[role] = names.index(candidates[0])
        return roles | {name: index for index, name in enumerate(names) if VIEW_COLUMN.fullmatch(name)}

    def require_roles(self, header: Sequence[str], location: str) -> dict[str, int]:
        """Return `find_roles` without the ignored roles. Raise InputError if `header` is incomplete or ambiguous."""
        roles = self.find_roles(header)
        names = [normalize_column_name(name) for name in header]
        header_summary = ", ".join(repr(name[:40]) for name in header[:20])
        for role, name in self.mapped.items():
            if name not in names:
                default_roles = ColumnMapping().find_roles(header)
                if role not in default_roles or not self.allow_missing:
                    raise InputError(
                        f"{location} has no column {name!r}, which --data.columns names. It has {header_summary}. "
                        f"Map {role} to one of those columns."
                    )
                roles[role] = default_roles[role]
        if not get_text_columns(roles):
            missing_roles = " and ".join(role for role in PAIR_COLUMNS if role not in roles)
            raise InputError(
                f"{location} has no {missing_roles} column, and no text column. It has {header_summary}. "
                "Map other names with --data.columns text=COLUMN, or --data.columns premise=COLUMN,hypothesis=COLUMN."
            )
        roles = {role: index for role, index in roles.items() if role not in self.ignored}
        for index in roles.values():
            if names.count(names[index]) > 1:
                raise InputError(f"{location} has two columns named {names[index]!r}. Rename or remove one.")
        if self.labelled and "label" in roles:
            self._require_one_label_column(names, names[roles["label"]], location)
        return roles

    def _require_one_label_column(self, names: Sequence[str], label_name: str, location: str) -> None:
        candidates = [name for name in AMBIGUOUS_LABEL_NAMES if name in names and name not in self.mapped.values()]
        if label_name in candidates and len(candidates) > 1:
            raise InputError(
                f"{location} has the columns {' and '.join(map(repr, candidates))}, and either may be the label. "
                f"Choose one, as in --data.columns label={candidates[-1]}."
            )
