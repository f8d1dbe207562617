"""Jobs, and the `concurrent.futures` executors that run them: in this process, in a subprocess, or on Dask."""
