"""The public commands. Each module calls the pipeline steps of one command in order."""
