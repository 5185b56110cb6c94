"""A job list as spreadsheets save it: the same requests, or an error that names the cell."""

import csv
import io
import json

import pytest

from jobrelay.cli.job_list import check_file, read_file
from jobrelay.schemas.errors import JobrelayError

DEFAULTS = {"provider": "replicate", "model": "acme/painter"}
ROWS = [
    ["key", "prompt", "seed", "scale", "go_fast"],
    ["007", 'a "café"; red, or blue', "42", "0.125", "TRUE"],
    ["8", "[two]\nlines", "-1", "", "false"],
]
JOBS = [
    ("007", {"prompt": 'a "café"; red, or blue', "seed": 42, "scale": 0.125, "go_fast": True}),
    ("8", {"prompt": "[two]\nlines", "seed": -1, "go_fast": False}),
]


def sheet(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def lines(content, name="jobs.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        count, found = check_file(path, DEFAULTS), list(read_file(path, DEFAULTS))
        assert count == len(found)
        return found

    return lines


def inputs(lines):
    return [json.loads(bytes(line.request.input)) for line in lines]


SAVED = {
    "plain": sheet(),
    "Excel's CSV UTF-8": sheet().encode("utf-8-sig"),
    "Excel's Unicode text": sheet(delimiter="\t").encode("utf-16"),
    "big-endian": ("\ufeff" + sheet()).encode("utf-16-be"),
    "German": sheet(delimiter=";").replace("0.125", "0,125").replace("TRUE", "WAHR"),
    "sep line": "sep=;\r\n" + sheet(delimiter=";"),
    "old Mac": sheet(lineterminator="\n").replace("\n", "\r"),
    "CRLF in a cell": sheet(lineterminator="\n").replace("\n", "\r\n"),
    "all quoted": sheet(quoting=csv.QUOTE_ALL),
    "title and gaps": sheet([["Covers, March"], [], ROWS[0], ROWS[1], [""] * 5, ROWS[0], ROWS[2]]),
    "empty columns": sheet([["", *row, "", ""] for row in ROWS]),
    "headings for people": sheet([[" Key", "PROMPT", "Seed", "input.scale", "Go Fast"], *ROWS[1:]]),
    "notes": sheet([[*row, note] for row, note in zip(ROWS, ["# notes", "ask Ann", "5%"], strict=True)]),
    "pandas": sheet().replace("42", "42.0").replace("0.125", "1.25E-01"),
}


@pytest.mark.parametrize("name", ["jobs.csv", "jobs.txt"])
@pytest.mark.parametrize("form", SAVED)
def test_a_sheet_reads_the_same_however_it_is_saved(read, form, name):
    lines = read(SAVED[form], name)
    assert repr(list(zip((line.key for line in lines), inputs(lines), strict=True))) == repr(JOBS)


def test_columns_reach_every_part_of_a_request(read):
    header = (
        "source.id,source.version,route,user,priority,metadata.order,input.model,promptText:text,size.w,image,x:json"
    )
    (line,) = read(f'{header}\n12,3,covers,99,5,007,flux,1984,512,"[1, 2]","""auto"""')
    request = line.request
    assert (request.source.id, request.source.version, request.route, request.provider) == ("12", 3, "covers", None)
    assert (request.user, request.priority, json.loads(bytes(request.metadata))) == ("99", 5, {"order": "007"})
    assert inputs([line]) == [{"model": "flux", "promptText": "1984", "size": {"w": 512}, "image": [1, 2], "x": "auto"}]
    assert inputs(read(f'key,input\na,"{{""seed"": {2**70}}}"')) == [{"seed": 2**70}]
    assert inputs(read(f"key,prompt\na,{'x' * 200_000}")) == [{"prompt": "x" * 200_000}]
    assert [line.request.provider_job_id for line in read("provider_job_id\nabc\n")] == ["abc"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("key;steps\na;1.234", "line 2: '1.234' under `steps` may have thousands or decimals. Write 1234 or 1.2340"),
        ('key,steps\na,"1,234"', "may have thousands or decimals"),
        ('key,scale\na,"0,5"', "is no plain number"),
        ("key,share\na,5%", "is no plain number"),
        ("key,zip\na,01234", "name the column `zip:text`"),
        ('key,prompt\na,"a\ndoor"\nb,1984', "line 3: '1984' under `prompt` is a number, and line 2 has text there: 'a"),
        ("key,prompt\n1.23457E+11,door", "has lost digits"),
        ("key,prompt\na,#N/A", "is a formula's error"),
        ("key,x:json\na,auto", "is not JSON"),
        ("key,prompt\na,red, or blue", "'or blue' is in a column with no name"),
        ('key,prompt\na,"door\nb,gate', "Line 2 of"),
        ("key,seed\na,1\nTotal,1", "line 3: It looks like a row of totals"),
        ("key,prompt\na,door\nExported on Monday", "line 3: It has no input. If 'Exported on Monday' is a note"),
        ("key,prompt\n,door", "It needs a `key`"),
        ("key,prompt\na,door\na,gate", "It has the key of line 2"),
        ("key,prompt,input\na,door,{}", "set the same field"),
        ("id,prompt\na,door", "has no header with a column `key`"),
        ("key,prompt\n", "holds no requests"),
        ("key,prompt\na,café".encode("cp1252"), "as CSV UTF-8"),
        (b"PK\x03\x04", "is a workbook"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_sheet_that_could_be_misread_names_the_cause(read, content, cause):
    with pytest.raises(JobrelayError) as error:
        read(content)
    assert cause in str(error.value)
