"""Which strings of an output are files, and what a file is called."""

import base64

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobrelay.adapters.outputs import find_files
from jobrelay.schemas.file_names import safe_name
from tests.support.values import image

OWN = "https://replicate.delivery/xe/out.png"
R2 = "https://outputs.0d37.r2.cloudflarestorage.com/a1b2?X-Amz-Expires=86400&X-Amz-Signature=f00d"
PAGE = "https://docs.test/guide"
PNG = base64.b64encode(image("PNG")).decode()


def kinds(output):
    return [(file.kind, file.text) for file in find_files(output, "replicate.delivery".__eq__)]


@pytest.mark.parametrize(
    ("output", "link"),
    [
        (R2, R2),
        ({"anything": R2}, R2),
        ({"x": "https://cdn.test/a?Expires=9&Signature=f"}, "https://cdn.test/a?Expires=9&Signature=f"),
        ({"x": "https://b.s3.eu-west-1.amazonaws.com/k"}, "https://b.s3.eu-west-1.amazonaws.com/k"),
        (["https://cdn.test/style.safetensors"], "https://cdn.test/style.safetensors"),
        (["https://cdn.test/a.MP4", "a caption"], "https://cdn.test/a.MP4"),
        ({"title": "Song", "audio_url": "https://cdn.test/a.mp3"}, "https://cdn.test/a.mp3"),
        ({"title": "Song", "url": "https://cdn.test/a.mp3"}, "https://cdn.test/a.mp3"),
        (f" {OWN}\n", OWN),
        ("https://replicate.delivery/out/my song.png", "https://replicate.delivery/out/my song.png"),
    ],
)
def test_an_evident_file_is_copied_from_any_host(output, link):
    assert kinds(output) == [("url", link)]


@pytest.mark.parametrize(
    "output",
    [
        "https://cdn.test/a1b2",
        {"video": {"url": "https://cdn.test/a1b2"}},
        {"x": {"url": "https://cdn.test/a1b2", "content_type": "image/png"}},
        {"srt": "https://cdn.test/a.srt"},
        "https://cdn.test/out/my song.png",
        "https://example.com/image.png",
        {"sources": {"vocals": R2}},
    ],
)
def test_a_likely_file_is_fetched_and_stays_as_text_if_it_is_none(output):
    assert [kind for kind, _ in kinds(output)] == ["maybe"]


@pytest.mark.parametrize(
    "output",
    [
        ["See", " ", "https://example.org/docs", " for", " more."],
        {"answer": "Yes.", "citations": [PAGE]},
        {"results": [{"title": "Guide", "url": PAGE, "snippet": "..."}]},
        f"{PAGE} is a good place to start",
        f"Read {PAGE}.",
        "https://",
        "https://...",
        "https://<your-bucket>/out.png",
        {"image": "https://relay.test/v1/links/ast_01.99.scrubbed/in.png"},
        "data: 5 rows, 2 columns",
        "data:text/plain, followed by the text, is the simplest form",
        f"data:image/png;base64,{PNG} is how you embed one",
        "data:image/png;base64,",
        "data:image/png;base64,...",
        "data:image/png;base64,iVBORw0KGgo...",
        "data:image/png;base64,<BASE64>",
        "data:image/png;base64,YOUR_BASE64_ENCODED_IMAGE_GOES_HERE",
        "data:text/plain;base64,hello",
        "data:text/plain,{text}",
    ],
)
def test_an_answer_or_a_placeholder_is_text(output):
    assert kinds(output) == []


@pytest.mark.parametrize(
    ("output", "link"),
    [
        ({"answer": PAGE}, PAGE),
        (["See ", "https://docs.test/paper.pdf", " too"], "https://docs.test/paper.pdf"),
        (f"Here it is: ![a fox]({OWN}).", OWN),
        (f'{{"resultUrls": ["{R2}"]}}', R2),
        (["Here ", "http", "s://replicate", ".delivery/xe/out.png", " it is"], OWN),
        ({OWN: 0.9}, OWN),
    ],
)
def test_a_link_that_may_expire_or_be_a_file_is_reported_and_never_fetched(output, link):
    assert kinds(output) == [("left", link)]


def test_an_svg_may_stand_in_a_data_uri_as_it_is():
    uri = 'data:image/svg+xml;utf8,<svg xmlns="http://www.w3.org/2000/svg"><rect width="1"/></svg>'
    assert kinds(uri) == [("data_uri", uri)]


@pytest.mark.parametrize(
    ("given_name", "content_type", "name"),
    [
        ("/a/style.safetensors", "application/octet-stream", "style.safetensors"),
        ("talk.en.srt", "text/plain", "talk.en.srt"),
        ("weights.pt", "application/zip", "weights.pt"),
        ("C:\\photos\\my song.png", "image/png", "my song.png"),
        ("Größe.JPEG", "image/jpeg", "Größe.JPEG"),
        ("out.png", "image/jpeg", "out.jpg"),
        ("flux-1.1", "image/webp", "flux-1.1.webp"),
        ("a1b2", "video/mp4", "a1b2.mp4"),
        ('../a"\r\n;b.txt', "text/plain", "a_b.txt"),
        ("..", "image/png", "fallback.png"),
        (None, "application/x-odd", "fallback"),
        ("NUL.txt", "text/plain", "_NUL.txt"),
        ("é" * 400 + ".tar", "application/x-tar", "é" * 100 + ".tar"),
    ],
)
def test_a_file_keeps_its_name(given_name, content_type, name):
    assert safe_name(given_name, content_type, "fallback") == name


@given(st.text(st.characters()) | st.text("./\\ -a"), st.sampled_from(["image/png", "text/plain", "application/x-odd"]))
def test_any_name_becomes_one_safe_part_of_a_path(given_name, content_type):
    name = safe_name(given_name, content_type, "fallback")
    assert name.isprintable() and 0 < len(name.encode()) < 255
    assert not set(name) & set('/\\"%;:?#<>') and name[0] not in ". -"
