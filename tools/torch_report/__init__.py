"""The program behind artifact_report, which benchmarks artifacts against eager PyTorch.

`cli` asks `plan` for the candidates (eager PyTorch and the artifacts) and the workloads (a method
at given sizes). For each workload, `measuring` has `processes` start one `worker` per candidate,
which calls the model through `runners`. What the workers measure is collected in `results`, and
shown by `tables` and `page`.
"""
