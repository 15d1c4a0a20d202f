"""Searches for CPU schedules that beat the default ones.

tuner.py shares trials among tasks. In a trial, search.py proposes a schedule, and benchmark.py
compiles and times it. The best go into the log (log.py), which builds replay.
"""
