"""The jobs, resources and sites that the service knows."""
