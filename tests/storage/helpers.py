import asyncio

KEY = "assets/default/job_1/lease_1-0"


async def source(*chunks):
    for chunk in chunks:
        yield chunk


async def put(store, key, data=b"data"):
    await store.put(key, source(data), "image/png")


async def read(store, key, *span):
    return b"".join([block async for block in store.read(key, *span)])


async def keys(store, prefix="assets/"):
    return sorted([key async for key in store.keys(prefix)])


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)
