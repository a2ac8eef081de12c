"""Installs programs from conda-forge into a folder, with no need of conda."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def main(prefix: str, packages: list[str]) -> None:
    records = await solve(["conda-forge"], packages, virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(f"usage: {sys.argv[0]} FOLDER PACKAGE...")
    asyncio.run(main(sys.argv[1], sys.argv[2:]))
    # One of rattler's threads can abort Python while it shuts down, so skip the shutdown.
    os._exit(0)
