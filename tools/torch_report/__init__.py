"""artifact_report: measures artifacts beside eager PyTorch."""
