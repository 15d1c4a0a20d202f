"""Wraps finished artifacts for a service: in a tar, a typed class or a TorchScript module."""
