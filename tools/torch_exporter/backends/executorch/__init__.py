"""ExecuTorch: one `.pte` with every method. XNNPACK holds weights, so compiling sees them."""
