"""State dict keys that are independent of attribute names, as they are stored in checkpoints."""

from functools import partial
from typing import Any

from torch import nn


def register_stored_name(module: nn.Module, attribute_name: str, stored_name: str) -> None:
    """Save and load the submodule `attribute_name` of `module` under the key prefix `stored_name`."""
    module.register_state_dict_post_hook(partial(_rename_keys, attribute_name, stored_name))
    module.register_load_state_dict_pre_hook(partial(_rename_keys, stored_name, attribute_name))


def _rename_keys(
    old_name: str, new_name: str, module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any
) -> None:
    old_prefix = f"{prefix}{old_name}."
    for key in list(state_dict):
        if key.startswith(old_prefix):
            state_dict[f"{prefix}{new_name}.{key.removeprefix(old_prefix)}"] = state_dict.pop(key)
