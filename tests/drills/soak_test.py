"""Makes a million calls with mixed sizes, errors, loads and unloads. Nothing may grow meanwhile.

soak_test.cc does the same from C++.
"""

import concurrent.futures
import gc
import os
import random

import pytest
import torch
from artifacts import each_backend, forward_inputs, manifest_of
from process_memory import status

import torch_artifacts

CALLS, ROUNDS, CALLERS = 10**6, 20, 2
ALLOWED_GROWTH = 2**22  # That is 8 bytes for each call in between.
INPUTS = {batch: forward_inputs(batch) for batch in range(1, 18)}
INDICES = [torch.tensor([each]) for each in (3, 2**14)]


def keep_calling(shared, backend, seed):
    draw, (good, bad) = random.Random(seed), INDICES
    # Each caller loads an artifact of its own, which is unloaded when it ends.
    options = {"threads": draw.choice([1, 2]), "mmap": draw.random() < 0.5}
    own, votes = torch_artifacts.load(manifest_of(backend), **options), 0
    for _ in range(CALLS // (ROUNDS * CALLERS)):
        choice, batch = draw.random(), draw.randint(1, 16)
        if choice < 0.4:
            assert len(shared(*INPUTS[batch])[0]) == batch
        elif choice < 0.7:
            assert len(own(*(each.numpy() for each in INPUTS[batch]))[0]) == batch
        elif choice < 0.97:
            assert own.vote(good, good) == (votes := votes + 1)
        elif choice < 0.98:
            with pytest.raises(torch_artifacts.InputError):
                shared(*INPUTS[17])
        elif choice < 0.99:
            with pytest.raises(torch_artifacts.InputError):
                own.vote(good, bad)
        elif choice < 0.999:
            saved, own = own.save_state(), own.new_instance()
            own.load_state(saved)
        else:
            own.spread(torch.ones(512))


def usage():
    gc.collect()
    return status("VmRSS"), len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


@each_backend
def test_memory_threads_and_files_stay_flat(backend):
    shared, samples = torch_artifacts.load(manifest_of(backend), threads=1), []
    for number in range(ROUNDS):
        with concurrent.futures.ThreadPoolExecutor(CALLERS) as pool:
            seeds = range(number * CALLERS, (number + 1) * CALLERS)
            list(pool.map(lambda seed: keep_calling(shared, backend, seed), seeds))
        samples.append(usage())
    # Pools fill during the first quarter. Threads take a moment to end, so each minimum counts.
    quarter = ROUNDS // 4
    early, late = (list(map(min, *samples[at : at + quarter])) for at in (quarter, 3 * quarter))
    print(f"{backend}: bytes, threads and files went from {early} to {late}")
    assert late[0] - early[0] < ALLOWED_GROWTH and late[1] <= early[1] and late[2] <= early[2]
