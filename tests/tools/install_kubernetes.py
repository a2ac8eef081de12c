"""Installs kube-apiserver, kube-controller-manager and etcd from conda-forge into a folder."""

import asyncio
import sys

from rattler import VirtualPackage, install, solve

PACKAGES = ["kubernetes-server 1.34.*", "etcd"]


async def main(prefix: str) -> None:
    records = await solve(["conda-forge"], PACKAGES, virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} FOLDER")
    asyncio.run(main(sys.argv[1]))
