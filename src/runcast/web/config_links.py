"""A pasted config, packed into a page's address."""

import base64
import zlib

from runcast.base.errors import RuncastError
from runcast.base.units import format_bytes

MAX_CONFIG_BYTES = 128 * 2**10

_MAX_PACKED_CHARACTERS = 40_000  # the server reads an address of up to 64 KiB


def pack_config(config: str) -> str:
    data = config.replace("\r\n", "\n").encode()
    packed = base64.urlsafe_b64encode(zlib.compress(data, 9)).decode()
    if len(data) > MAX_CONFIG_BYTES or len(packed) > _MAX_PACKED_CHARACTERS:
        raise RuncastError(
            f"the config is too large for a link. The limit is {format_bytes(MAX_CONFIG_BYTES)}, or less if it "
            "compresses badly. Leave out long lists such as label2id."
        )
    return packed


def unpack_config(packed: str) -> str:
    try:
        unpacker = zlib.decompressobj()
        text = unpacker.decompress(base64.urlsafe_b64decode(packed), MAX_CONFIG_BYTES).decode()
    except (ValueError, zlib.error):
        text = ""
    if not (text and unpacker.eof):
        raise RuncastError("the config in this link is damaged or cut short. Paste it again.")
    return text
