"""The pytest modules that py_artifact_test and a torch_model's `.test` target run."""
