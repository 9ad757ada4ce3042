"""The `triptych` command, a file for each subcommand. It may import all of services."""
