"""Decodes many conversations on one thread, a token of each in turn (continuous batching)."""

import queue
import threading
from typing import Protocol

from torch_artifacts.artifact import Artifact
from torch_artifacts.errors import InputError
from torch_artifacts.tasks.decoder import Decoder
from torch_artifacts.tasks.description import Description
from torch_artifacts.tasks.generation import TokenSequence


class Conversation(Protocol):
    sequence: TokenSequence

    def is_cancelled(self) -> bool: ...

    def send(self, finish_reason: str) -> None: ...

    def fail(self, error: Exception) -> None: ...


class Scheduler:
    def __init__(self, artifact: Artifact, most_sequences: int) -> None:
        self._artifact, self._most_sequences = artifact, most_sequences
        self._context = Description.of(artifact.assets).context or 0
        self._waiting: queue.SimpleQueue[Conversation | None] = queue.SimpleQueue()
        self._running: dict[Decoder, dict[int, Conversation]] = {}  # By their slots.
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def add(self, conversation: Conversation) -> None:
        self._waiting.put(conversation)

    def close(self) -> None:
        """Returns when every conversation has ended."""
        self._waiting.put(None)
        self._thread.join()

    def _run(self) -> None:
        is_open = True
        while (count := sum(map(len, self._running.values()))) or is_open:
            # One prompt is read in each round, so that many new ones do not stall the others.
            if is_open and count < self._most_sequences and not (count and self._waiting.empty()):
                if conversation := self._waiting.get():
                    self._start(conversation)
                is_open = conversation is not None
            for decoder, slots in list(self._running.items()):
                self._step(decoder, dict(slots))
                if not slots and len(self._running) > 1:
                    del self._running[decoder]  # This frees its KV cache.

    def _start(self, conversation: Conversation) -> None:
        """Reads the prompt in a step of its own, so that a bad one fails alone."""
        try:
            free = ((x, n) for x, slots in self._running.items() for n in x.slots if n not in slots)
            decoder, slot = next(free, None) or (Decoder(self._artifact, self._context), 0)
            if not conversation.is_cancelled():
                conversation.sequence.encode_with(decoder)
        except Exception as error:
            conversation.fail(error)
            return
        self._running.setdefault(decoder, {})[slot] = conversation
        self._step(decoder, {slot: conversation})

    def _step(self, decoder: Decoder, batch: dict[int, Conversation]) -> None:
        """Adds a token to each of these conversations, and takes out those that end."""
        running = self._running[decoder]
        for slot in [slot for slot, each in batch.items() if each.is_cancelled()]:
            del batch[slot]
            running.pop(slot).fail(InputError("the request was cancelled"))
        try:
            logits = decoder.logits_after({x: each.sequence.tokens for x, each in batch.items()})
        except Exception as error:
            for slot in batch:
                running.pop(slot).fail(error)
            return
        for slot, conversation in batch.items():
            sequence = conversation.sequence
            try:
                if not sequence.finish_reason:
                    sequence.add_token(logits[slot])
                conversation.send(sequence.finish_reason)
                if sequence.finish_reason:
                    del running[slot]
            except Exception as error:
                running.pop(slot).fail(error)
