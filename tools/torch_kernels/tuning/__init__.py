"""Searches for CPU schedules that beat the default ones.

tuner.py shares trials among tasks. In a trial, search.py proposes a schedule, benchmark.py compiles
it, and timing.py times it. The best go into the log (log.py), which builds replay.
"""
