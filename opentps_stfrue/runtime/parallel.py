"""Running functions in threads.

Threads only help functions that release the GIL, as NumPy, SciPy, SimpleITK and `jit_compile` functions do. Two
threads must not share a SimpleITK image, because images are not thread-safe.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from opentps_stfrue.runtime.platform import count_available_cores

CORE_COUNT = count_available_cores()


def run_concurrently[A, B](first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
    """Call `first` in this thread and `second` in another, and return both results."""
    with ThreadPoolExecutor(1) as pool:
        second_future = pool.submit(second)
        return first(), second_future.result()


def map_in_threads[A, B](function: Callable[[A], B], items: Iterable[A], max_thread_count: int = CORE_COUNT) -> list[B]:
    """Apply `function` to each of `items`, with at most one thread per core, and return the results in order."""
    with ThreadPoolExecutor(min(max_thread_count, CORE_COUNT)) as pool:
        return list(pool.map(function, items))


def run_on_all_cores[T](function: Callable[..., T], *arguments: object) -> list[T]:
    """Call `function(*arguments, thread_index, thread_count)` once per core. Each call must select its own items.

    This replaces numba's `parallel` option, whose thread pools either conflict with torch's or abort when two threads
    use them at once.
    """
    return map_in_threads(lambda thread_index: function(*arguments, thread_index, CORE_COUNT), range(CORE_COUNT))
