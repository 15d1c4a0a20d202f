"""Prints the last URL on the Hub's own host that a URL redirects to. HF_TOKEN holds the token.

The Hub redirects within its host for a renamed repository, and for files that it caches. Bazel
sends a token only to the very URL that it was given, and garbles some names in a redirect. So it
must be given that last URL.
"""

import os
import sys
import urllib.error
import urllib.parse
import urllib.request
from typing import Any


class _WithinHost(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request: Any, *reply: Any) -> Any:
        url = reply[-1]
        if urllib.parse.urlsplit(url)[:2] != urllib.parse.urlsplit(request.full_url)[:2]:
            return None  # The token must not go to a content delivery network.
        return urllib.request.Request(url, headers=request.headers, method="HEAD")


def main() -> None:
    token = os.environ["HF_TOKEN"]
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    request = urllib.request.Request(sys.argv[1], headers=headers, method="HEAD")
    try:
        print(urllib.request.build_opener(_WithinHost).open(request, timeout=60).url)
    except urllib.error.HTTPError as reply:
        print(reply.url)


if __name__ == "__main__":
    main()
