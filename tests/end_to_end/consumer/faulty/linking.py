from exported_backend.linking import link  # noqa: F401
