"""An executor that runs each call in the calling thread."""

from collections.abc import Callable
from concurrent.futures import Executor, Future


class SerialExecutor(Executor):
    """Runs a call before `submit` returns. Unlike in a thread pool, Ctrl-C interrupts the call and lets it clean up."""

    def submit[**P, T](self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future
