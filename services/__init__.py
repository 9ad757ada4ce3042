"""Internal: the services, their launchers and the command line."""
