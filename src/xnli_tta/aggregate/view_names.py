"""The syntax of view names, `FAMILY[#RANK][@QUALIFIER]`, and of `--views` entries, `NAME[=module:function]`."""

from collections.abc import Iterable
from typing import NamedTuple

from xnli_tta.data.languages import canonicalize_code

ROUND_TRIP_PREFIX = "back:"


class ViewName(NamedTuple):
    """The components of a view name. `str` joins them."""

    family: str  # as --views lists it: en, back:de or beams:3
    rank: str = ""  # of a beam hypothesis, from 1
    qualifier: str = ""  # an additional translations file or an expert: deepl in en@deepl

    @property
    def base(self) -> str:
        """The name without its qualifier."""
        return f"{self.family}#{self.rank}" if self.rank else self.family

    def __str__(self) -> str:
        return f"{self.base}@{self.qualifier}" if self.qualifier else self.base


class ViewEntry(NamedTuple):
    name: str
    reference: str | None  # the `module:function` of a user's view


def parse_view_name(name: str) -> ViewName:
    base, _, qualifier = name.partition("@")
    family, _, rank = base.partition("#")
    return ViewName(family, rank, qualifier)


def canonicalize_view_name(name: str) -> str:
    """Replace an equivalent language code in a stored name: `no@expert` for `nb@expert`, `back:fil` for `back:tl`."""
    view_name = parse_view_name(name)
    prefix = ROUND_TRIP_PREFIX if view_name.family.startswith(ROUND_TRIP_PREFIX) else ""
    code = canonicalize_code(view_name.family.removeprefix(prefix))
    return str(view_name._replace(family=prefix + code))


def parse_view_entry(entry: str) -> ViewEntry:
    name, separator, reference = entry.partition("=")
    return ViewEntry(name.strip(), reference.strip() if separator else None)


def restore_view_entries(names: Iterable[str], saved_entries: Iterable[str]) -> list[str]:
    """Replace each of `names` that `saved_entries` defines as a user's view by its `NAME=module:function`."""
    entries_by_name = {parse_view_entry(entry).name: entry for entry in saved_entries}
    return [entries_by_name.get(name, name) for name in names]
