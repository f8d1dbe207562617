"""Infrastructure without domain logic: caching, progress, threads, files and temporary directories."""
