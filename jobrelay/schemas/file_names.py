"""Makes a file's name safe for a link, a header and a disk.

The table of types is our own and not the system's, so that every machine gives a file the same name.
"""

import re
import unicodedata

NAME_BYTES_MAX = 200

# Each type's usual extension comes first.
_EXTENSIONS = {
    "image/png": "png apng",
    "image/jpeg": "jpg jpeg jfif",
    "image/gif": "gif",
    "image/webp": "webp",
    "image/avif": "avif",
    "image/heic": "heic heif",
    "image/bmp": "bmp",
    "image/tiff": "tiff tif",
    "image/svg+xml": "svg",
    "audio/mpeg": "mp3",
    "audio/wav": "wav",
    "audio/flac": "flac",
    "audio/ogg": "ogg opus",
    "audio/aac": "aac",
    "audio/mp4": "m4a",
    "audio/midi": "mid midi",
    "video/mp4": "mp4 m4v",
    "video/webm": "webm",
    "video/quicktime": "mov",
    "video/x-matroska": "mkv",
    "video/x-msvideo": "avi",
    "model/gltf-binary": "glb",
    "application/pdf": "pdf",
    "application/zip": "zip",
    "application/x-tar": "tar",
    "application/gzip": "gz tgz",
    "application/json": "json",
    "application/jsonl": "jsonl",
    "text/csv": "csv",
    "text/vtt": "vtt",
    "text/plain": "txt srt ass tsv",
    "application/octet-stream": (
        "bin safetensors ckpt pt pth gguf onnx npy npz pkl parquet h5 exr hdr psd gltf obj fbx stl ply usdz splat "
        "pdb cif docx xlsx pptx epub 7z"
    ),
}
_TYPES = {extension: media_type for media_type, listed in _EXTENSIONS.items() for extension in listed.split()}
_USUAL = {media_type: listed.partition(" ")[0] for media_type, listed in _EXTENSIONS.items()} | {"text/html": "html"}
# Providers often give these types the wrong extension, and the next model trusts it. Their first bytes are unambiguous,
# so the extension is corrected.
_CORRECTED = ("image/png", "image/jpeg", "image/gif", "image/webp")

_UNSAFE = re.compile(r"[^\w .()+-]+")
_EXTENSION = re.compile(r"(.*?)(?:\.([A-Za-z0-9]{1,12}))?", re.DOTALL)
_WINDOWS_DEVICE = re.compile(r"(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)", re.IGNORECASE)


def type_by_name(name: str) -> str | None:
    """The type that a file's extension stands for, if it is a known one."""
    _, dot, extension = name.rpartition(".")
    return _TYPES.get(extension.lower()) if dot else None


def safe_name(given: str | None, content_type: str, fallback: str) -> str:
    """Clean the last part of `given`, or use `fallback`. A missing or wrong image extension is put right."""
    last_part = (given or "")[-1000:].replace("\\", "/").rpartition("/")[2]
    cleaned = _UNSAFE.sub("_", unicodedata.normalize("NFC", last_part)).rstrip(" .")
    stem, extension = _EXTENSION.fullmatch(cleaned).groups()  # type: ignore[union-attr]
    stem = stem.lstrip(" .-").encode()[:NAME_BYTES_MAX].decode(errors="ignore") or fallback
    if extension is None or (content_type in _CORRECTED and type_by_name(cleaned) != content_type):
        stem += f".{extension}" if extension and type_by_name(cleaned) is None else ""
        extension = _USUAL.get(content_type)
    name = f"{stem}.{extension}" if extension else stem
    return f"_{name}" if _WINDOWS_DEVICE.match(name) else name
