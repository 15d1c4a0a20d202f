"""Writes the typed classes of cc_artifact_library and py_artifact_library."""
