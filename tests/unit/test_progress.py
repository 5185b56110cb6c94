from jobrelay.cli import output
from tests.support.waiting import eventually


async def test_without_a_terminal_progress_is_told_in_lines_while_the_work_goes_on(capsys, monkeypatch):
    monkeypatch.setattr(output, "PROGRESS_LINE_SECONDS", 0.01)
    with output.progress_bar() as progress:
        progress.advance(progress.add_task("Events", total=9000), 4000)
        await eventually(lambda: "Events: 4000 of 9000\n" in capsys.readouterr().err)
        progress.advance(progress.add_task("Jobs", total=None), 7)
        await eventually(lambda: "Jobs: 7\n" in capsys.readouterr().err)
