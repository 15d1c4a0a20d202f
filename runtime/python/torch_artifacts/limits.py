"""How large our files may be. Keep runtime/cc/torch_artifacts/limits.h in step."""

import json
from typing import Any

MANIFEST_BYTES = 16 * 2**20
CASE_FILE_BYTES = 4 * 2**30
CASE_FILE_CALLS = 20_000
NESTING = 32  # Of containers, in an argument or a result.
JSON_DEPTH = 100  # Each of those takes two levels.


def parse_json(text: str | bytes) -> Any:
    """Raises ValueError."""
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
