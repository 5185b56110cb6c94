"""The program that `fetch` runs: `python -m jobrelay.local.download conda|jars SPEC FOLDER`."""

import asyncio
import os
import shutil
import sys
from pathlib import Path


async def install_conda_package(spec: str, folder: Path, scratch: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=scratch / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records, folder, cache_dir=scratch / "packages", execute_link_scripts=False, show_progress=False
    )


def copy_jars(coordinates: str, folder: Path, scratch: Path) -> None:
    import jgo

    os.environ["M2_REPO"] = str(scratch / "repository")
    for jar in jgo.build(coordinates, cache_dir=scratch / "environment").path.rglob("*.jar"):
        shutil.copyfile(jar, folder / jar.name)


def main(kind: str, spec: str, folder: Path) -> None:
    # With no cache outside the folder, an interrupted download leaves nothing for the next one to trust.
    scratch = folder / ".scratch"
    scratch.mkdir(parents=True)
    if kind == "conda":
        asyncio.run(install_conda_package(spec, folder, scratch))
    else:
        copy_jars(spec, folder, scratch)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    try:
        main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
