"""A user's images, arrays and labels, read and made into a model's inputs."""
