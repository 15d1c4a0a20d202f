"""The `.tune` target: searches for schedules that beat the default ones."""
