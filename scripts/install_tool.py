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


def main(package: str, folder: str) -> int:
    try:
        asyncio.run(install(package, folder))
    except Exception as error:  # rattler's errors share no base class
        advice = "put it on PATH, and run make again"
        print(f"cannot install {package} from conda-forge ({error}); {advice}", file=sys.stderr, flush=True)
        return 1
    return 0


if __name__ == "__main__":
    # rattler's threads cannot be joined, and crash an interpreter that shuts down while they still run.
    os._exit(main(*sys.argv[1:]))
