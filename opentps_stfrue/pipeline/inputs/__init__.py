"""From paths or OpenTPS objects to a loaded case."""
