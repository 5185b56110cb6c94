"""A figure counts only if the work behind it was done right."""


class Failed(Exception):
    """A wrong result, or a program that did not run. It fails the row; a missed target does not."""


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise Failed(f"{what}: found {found}, expected {wanted}")
