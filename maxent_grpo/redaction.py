"""Keep tokens and keys out of what is printed, saved or published."""

import re
from typing import Any

_SECRET_KEY = re.compile(r"(hub_|hf_|access_|auth_|use_auth_)?token|(.*_)?(api_key|password|secret)", re.IGNORECASE)
_HUB_TOKEN = r"\bhf_[A-Za-z0-9]{20,}"


def without_secrets(value: Any) -> Any:
    """Options less the tokens and keys in them, at any depth: `model_init_kwargs` can hold one too."""
    if isinstance(value, dict):
        return {key: without_secrets(item) for key, item in value.items() if not _SECRET_KEY.fullmatch(str(key))}
    return [without_secrets(item) for item in value] if isinstance(value, list) else value


def redacted(message: str, *tokens: str | None) -> str:
    """A message less the given tokens, and less whatever looks like a token of the Hub."""
    known = [re.escape(token.strip()) for token in tokens if token and token.strip()]
    return re.sub("|".join([*known, _HUB_TOKEN]), "***", message)
