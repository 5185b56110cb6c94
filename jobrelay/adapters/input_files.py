"""Gets a job's files to a provider that cannot fetch them from us: by an upload, or else inside the input."""

import base64
from collections.abc import Sequence

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.types import InputFile, Rejected, Unreadable
from jobrelay.net.http import CallFailed, NotSent
from jobrelay.schemas.errors import Refusal

# In base64 this is under 5 MB, which is the lowest limit of the providers that we know.
INLINE_BYTES_MAX = 3_500_000


def check_sizes(adapter: Adapter, sizes: Sequence[int]) -> None:
    """`sizes` has one entry for each place in the input that names a file."""
    if bytes_max := adapter.traits.upload_bytes_max:
        fits, limit = max(sizes) <= bytes_max, f"{adapter.title} takes uploads of up to {bytes_max} bytes"
    else:
        fits, limit = sum(sizes) <= INLINE_BYTES_MAX, f"only {INLINE_BYTES_MAX} bytes of files fit inside an input"
    if not fits:
        detail = "The provider could not fetch this job's files: it cannot reach public_url, or that is not set"
        raise Refusal(400, "asset_unreachable", f"{detail}, and {limit}.")


async def hand_over(adapter: Adapter, file: InputFile) -> str:
    """Return what stands for the file in an input. This starts no job, so no failure of it is uncertain."""
    if not adapter.traits.upload_bytes_max:
        content = b"".join([chunk async for chunk in file.chunks()])
        return f"data:{file.content_type};base64,{base64.b64encode(content).decode()}"
    try:
        return await adapter.upload(file)
    except (CallFailed, Unreadable) as error:
        detail = f"The input file {file.name} was not uploaded: {error}"
        if isinstance(error, Rejected) and not error.may_be_gateways:
            raise Refusal(400, "asset_unreachable", detail) from None
        raise NotSent(detail) from None
