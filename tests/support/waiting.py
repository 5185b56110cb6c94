import asyncio
import inspect
import time


async def eventually(condition, seconds=30):
    """The first truthy value of `condition`, which may be async."""
    give_up_at = time.monotonic() + seconds
    pause = 0.01
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        if time.monotonic() > give_up_at:
            raise AssertionError(f"Still false after {seconds} seconds: {inspect.getsource(condition).strip()}")
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 0.25)


async def each_at_once(work, items, at_once=100):
    """`work` for every item, with results in order."""
    items = list(items)
    results = [None] * len(items)
    queue = iter(enumerate(items))

    async def worker():
        for index, item in queue:
            results[index] = await work(item)

    await asyncio.gather(*(worker() for _ in range(at_once)))
    return results
