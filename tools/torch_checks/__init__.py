"""The pytest modules behind the test rules."""
