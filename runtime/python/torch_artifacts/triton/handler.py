"""Answers a batch of requests so that a bad one fails alone."""

import abc
from collections.abc import Hashable, Sequence
from typing import Any

from torch_artifacts.triton import requests


class Handler(abc.ABC):
    @abc.abstractmethod
    def read(self, request: Any) -> tuple[Hashable, Any]:
        """Returns a key and the request's content. Requests with equal keys can run together."""

    @abc.abstractmethod
    def run(self, key: Any, contents: Sequence[Any]) -> list[dict[str, Any]]:
        """Returns the outputs of each request, by name."""

    def close(self) -> None:  # noqa: B027 - most handlers hold nothing that must be stopped
        """Runs before the model is unloaded."""

    def execute(self, batch: Sequence[Any]) -> list[Any]:
        responses, groups = {}, dict[Hashable, dict[int, Any]]()
        for index, request in enumerate(batch):
            try:
                key, content = self.read(request)
                groups.setdefault(key, {})[index] = content
            except Exception as error:
                responses[index] = requests.failure(error)
        for key, group in groups.items():
            responses |= zip(group, self._answer(key, list(group.values())), strict=True)
        return [responses[index] for index in range(len(batch))]

    def _answer(self, key: Hashable, contents: Sequence[Any]) -> list[Any]:
        """Finds the requests that fail by halving the batch."""
        try:
            return list(map(requests.response, self.run(key, contents)))
        except Exception as error:
            if len(contents) == 1:
                return [requests.failure(error)]
        half = len(contents) // 2
        return self._answer(key, contents[:half]) + self._answer(key, contents[half:])
