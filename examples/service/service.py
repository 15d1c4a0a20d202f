"""Answers each line of rents, sizes and distances with the best flat and its score."""

import sys

import numpy
import ranker_model


def answer(ranker: ranker_model.Model, request: str) -> str:
    numbers = numpy.array([float(word) for word in request.split()], numpy.float32)
    if len(numbers) % 3:
        raise ValueError("give three numbers for each flat")
    result = ranker.forward(numbers.reshape(len(numbers) // 3, 3))
    best = int(result["best"])
    return f"{best} {result['scores'][best]:.3f}"


def main() -> None:
    ranker = ranker_model.load()
    for request in sys.stdin:
        try:
            print(answer(ranker, request), flush=True)
        except ValueError as error:
            print(f"error: {error}", flush=True)


if __name__ == "__main__":
    main()
