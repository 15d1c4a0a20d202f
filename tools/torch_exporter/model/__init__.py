"""The user's model: its code, its checkpoint and its example inputs."""
