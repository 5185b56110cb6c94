"""One module a row, each with `run(rig)`. The first line of its docstring is the row's title."""
