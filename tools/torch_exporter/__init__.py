"""The programs behind the build actions. `python -m torch_exporter --help` lists them."""
