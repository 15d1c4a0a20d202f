"""Reads test cases (cases.py), runs them (replay.py) and compares the results (compare.py)."""
