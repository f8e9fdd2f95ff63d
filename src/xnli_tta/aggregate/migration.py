"""Rename the views that an aggregator.json names by a non-canonical language code, such as nb for no."""

from collections.abc import Mapping
from typing import Any

from xnli_tta.aggregate.names import NELDER_MEAD
from xnli_tta.aggregate.view_names import canonicalize_view_name
from xnli_tta.data.languages import canonicalize_code


def canonicalize_views(content: dict[str, Any]) -> None:
    """Rename the views in place. A view keeps its name if the file already contains the canonical name."""
    settings = content["model"]
    view_sources = settings.get("view_sources") or {}
    stored_names = {*content["views"], *settings["views"], *view_sources}
    new_names = {
        name: new_name for name in stored_names if (new_name := canonicalize_view_name(name)) not in stored_names
    }
    for name, sources in view_sources.items():
        view_sources[name] = {canonicalize_code(language): files for language, files in sources.items()}
    if not new_names:
        return

    _rename_fields(content, new_names, "views")
    _rename_fields(settings, new_names, "views", "experts", "expert_weights", "view_sources")
    for fit in (content["pooled"], *content["languages"].values()):
        _rename_fields(fit, new_names, "best_view", "selected")
        for entry in fit["calibrated"]:
            _rename_fields(entry, new_names, "views")
        for entry in fit[NELDER_MEAD]:
            _rename_fields(entry, new_names, "views", "weights")
        for entry in fit["policies"]:
            _rename_fields(entry, new_names, "order")


def _rename_fields(record: dict[str, Any], new_names: Mapping[str, str], *keys: str) -> None:
    """Apply `new_names` to the `keys` of `record`. Each value is a view name, a list, a dictionary by name, or None."""
    for key in keys:
        match record.get(key):
            case str(name):
                record[key] = new_names.get(name, name)
            case list(names):
                record[key] = [new_names.get(name, name) for name in names]
            case dict(values):
                record[key] = {new_names.get(name, name): value for name, value in values.items()}
