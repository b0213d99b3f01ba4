"""Install one program from conda-forge into a folder, with no root and no conda: PACKAGE FOLDER."""

import asyncio
import os
import sys

import rattler


async def install(package: str, folder: str) -> None:
    records = await rattler.solve(
        ["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, os.path.abspath(folder), show_progress=False)


if __name__ == "__main__":
    package, folder = sys.argv[1:]
    try:
        asyncio.run(install(package, folder))
    except Exception as error:  # rattler's errors share no base class
        sys.exit(f"cannot install {package} from conda-forge ({error}); put it on PATH, and run make again")
