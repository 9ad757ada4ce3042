"""The config's schema, its YAML file, and topologies. It imports no other folder of services."""
