"""Studies: a YAML file is expanded into a graph of steps, which are executed and then compared in a report."""
