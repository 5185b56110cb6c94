"""A loopback HTTP server that a test scripts: a file host, or a callback's endpoint."""

from aiohttp import web


class Endpoint:
    def __init__(self, handle):
        self.requests = []
        self._handle = handle

    async def __aenter__(self):
        async def record(request):
            self.requests.append((request.path, request.headers, await request.read()))
            return await self._handle(request)

        self._runner = web.ServerRunner(web.Server(record, handler_cancellation=True), shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"
        # The same server under a name that the settings do not allow.
        self.other_url = f"http://localhost:{self.port}"
        return self

    async def __aexit__(self, *exception):
        await self._runner.cleanup()
