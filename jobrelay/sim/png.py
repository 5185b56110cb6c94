"""Valid PNG images of any exact size, computed from a name and never stored.

Every image has the same compressed pixels, a grid of 16 tiles, and takes its palette from its name.
Chunks that decoders skip fill it up to its size.
"""

import hashlib
import struct
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

SIDE = 64
TILE = 16
PALETTE_BYTES = 16 * 3
CHUNK_FRAME_BYTES = 12
BLOCK_BYTES = 256 * 1024
FILLER = b"fiLl"


def _chunk(kind: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)


def _row(y: int) -> bytes:
    return b"\0" + bytes(y // TILE * 4 + x // TILE for x in range(SIDE))


_START = b"\x89PNG\r\n\x1a\n" + _chunk(b"IHDR", struct.pack(">IIBBBBB", SIDE, SIDE, 8, 3, 0, 0, 0))
_PIXELS = _chunk(b"IDAT", zlib.compress(b"".join(map(_row, range(SIDE))), 9))
_END = _chunk(b"IEND", b"")
_NOISE = hashlib.shake_128(FILLER).digest(BLOCK_BYTES)
_BLOCK_START = _chunk(FILLER, _NOISE[:-CHUNK_FRAME_BYTES])[:-12]
_BLOCK_START_CRC = zlib.crc32(_BLOCK_START[4:])
_HEAD_BYTES = len(_START) + CHUNK_FRAME_BYTES + PALETTE_BYTES + len(_PIXELS)

PNG_BYTES_MIN = _HEAD_BYTES + CHUNK_FRAME_BYTES + len(_END)


def _block(number: int) -> bytes:
    """Each block ends in its number, so a copy that swaps or repeats blocks has another hash."""
    mark = number.to_bytes(8)
    return _BLOCK_START + (mark + zlib.crc32(mark, _BLOCK_START_CRC).to_bytes(4))


@lru_cache(maxsize=16)
def _tail(filler_bytes: int) -> bytes:
    return _chunk(FILLER, _NOISE[:filler_bytes]) + _END


class Png(NamedTuple):
    name: str
    size: int

    @property
    def content_type(self) -> str:
        return "image/png"

    def pieces(self, start: int, stop: int) -> Iterator[bytes]:
        """The bytes from `start` up to `stop`, about a block at a time."""
        while start < stop:
            offset, part = self._part_at(start)
            piece = part[start - offset : stop - offset]
            yield piece
            start += len(piece)

    def read(self) -> bytes:
        return b"".join(self.pieces(0, self.size))

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for piece in self.pieces(0, self.size):
            digest.update(piece)
        return digest.hexdigest()

    def _part_at(self, position: int) -> tuple[int, bytes]:
        """The head, block or tail that holds a position, after the offset at which it starts."""
        if position < _HEAD_BYTES:
            palette = hashlib.shake_128(self.name.encode()).digest(PALETTE_BYTES)
            return 0, _START + _chunk(b"PLTE", palette) + _PIXELS
        blocks, rest = divmod(self.size - PNG_BYTES_MIN, BLOCK_BYTES)
        number = min((position - _HEAD_BYTES) // BLOCK_BYTES, blocks)
        return _HEAD_BYTES + number * BLOCK_BYTES, _block(number) if number < blocks else _tail(rest)
