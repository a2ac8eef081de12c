"""Makes the folder that installs Offramp with no compiler, from the binaries that cargo-lambda built."""

import argparse
import hashlib
import re
import shutil
import stat
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

REPOSITORY = Path(__file__).resolve().parent.parent
# Lambda takes no larger zip in a direct upload.
LARGEST_ZIP = 50_000_000
# How the template tells `sam build` to compile a function, up to the source folder that its zip replaces.
BUILD = re.compile(
    r"    Metadata:\n      BuildMethod: .*\n      BuildProperties: \{Binary: (?P<binary>.*)\}\n"
    r"(?P<properties>    Properties:\n(?:      .*\n)*?      CodeUri: )\.\n"
)
ARCHITECTURE = "    Default: x86_64\n    AllowedValues: [x86_64, arm64]\n"


def template(functions: list[str], architecture: str) -> str:
    """The template, pointing at the zips and allowing only the processor that they are built for."""
    text = (REPOSITORY / "template.yaml").read_text()
    named = sorted(found["binary"] for found in BUILD.finditer(text))
    if named != sorted(functions):
        sys.exit(f"template.yaml builds {named}, but the functions are {sorted(functions)}")
    if ARCHITECTURE not in text:
        sys.exit("template.yaml has no Architecture parameter in the expected form")
    text = text.replace(ARCHITECTURE, f"    Default: {architecture}\n    AllowedValues: [{architecture}]\n")
    return BUILD.sub(r"\g<properties>\g<binary>.zip\n", text)


def write_zip(binary: Path, path: Path) -> None:
    """The entry has a fixed date, so that the same binary gives the same zip and is not deployed again."""
    entry = ZipInfo("bootstrap")
    entry.external_attr = (stat.S_IFREG | 0o755) << 16
    with ZipFile(path, "w") as archive:
        archive.writestr(entry, binary.read_bytes(), ZIP_DEFLATED)
    if path.stat().st_size > LARGEST_ZIP:
        sys.exit(f"{path} is larger than {LARGEST_ZIP} bytes")


def write_checksums(folder: Path) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    lines = [f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(folder)}\n" for path in files]
    (folder / "SHA256SUMS").write_text("".join(lines))


def remove_earlier(folder: Path) -> None:
    """Removes only what an earlier run listed: someone may keep Terraform's state or SAM's settings here."""
    checksums = folder / "SHA256SUMS"
    for line in checksums.read_text().splitlines() if checksums.exists() else []:
        (folder / line.split(maxsplit=1)[1]).unlink(missing_ok=True)


def package(built: Path, folder: Path, functions: list[str], architecture: str) -> None:
    text = template(functions, architecture)
    with TemporaryDirectory() as temporary:
        staged = Path(temporary)
        (staged / "template.yaml").write_text(text)
        for function in functions:
            write_zip(built / function / "bootstrap", staged / f"{function}.zip")
        shutil.copy(built / "offramp" / "bootstrap", staged / "offramp")
        for name in ["LICENSE", "CHANGELOG.md", "deploy/update-stack"]:
            shutil.copy(REPOSITORY / name, staged)
        not_ours = shutil.ignore_patterns(".terraform*", "*.tfstate*", "*.tfvars*")
        shutil.copytree(REPOSITORY / "terraform", staged / "terraform", ignore=not_ours)
        write_checksums(staged)
        staged.chmod(0o755)
        remove_earlier(folder)
        shutil.copytree(staged, folder, dirs_exist_ok=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", choices=["x86_64", "arm64"], required=True)
    parser.add_argument("built", type=Path, help="holds NAME/bootstrap for each function and for the command")
    parser.add_argument("folder", type=Path)
    parser.add_argument("functions", nargs="+", metavar="function")
    arguments = parser.parse_args()
    package(arguments.built, arguments.folder, arguments.functions, arguments.architecture)
