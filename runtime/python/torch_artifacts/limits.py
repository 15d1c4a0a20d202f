"""Size limits for the files that we read. Keep runtime/cc/torch_artifacts/limits.h in sync."""

import json
from typing import Any

MANIFEST_BYTES = 16 * 2**20
CASE_FILE_BYTES = 4 * 2**30
CASE_FILE_CALLS = 20_000
PYTREE_DEPTH = 32  # The depth of the pytree of an argument or a result.
JSON_DEPTH = 100  # Each level of a pytree takes two levels of JSON.


def parse_json(text: str | bytes) -> Any:
    """Returns the parsed JSON, or raises ValueError if it is malformed or nested too deeply."""
    too_deep = ValueError(f"it is nested more than {JSON_DEPTH} levels deep")
    try:
        content = json.loads(text)
    except RecursionError:
        raise too_deep from None
    level = [content]
    for _ in range(JSON_DEPTH):
        containers = (
            x.values() if type(x) is dict else x for x in level if type(x) in (dict, list)
        )
        level = [item for each in containers for item in each]
    if level:
        raise too_deep
    return content
