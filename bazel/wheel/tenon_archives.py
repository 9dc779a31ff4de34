"""Writes a wheel or a source archive from files that are ready."""

import base64
import csv
import hashlib
import io
import os
import subprocess
import tarfile
import tomllib
import zipfile
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
_PROJECT = PYPROJECT["project"]
_STEM = f"{_PROJECT['name'].replace('-', '_')}-{_PROJECT['version']}"


def _metadata(fields: Iterable[str]) -> str:
    lines = [
        "Metadata-Version: 2.4",
        f"Name: {_PROJECT['name']}",
        f"Version: {_PROJECT['version']}",
        f"Summary: {_PROJECT['description']}",
        f"License-Expression: {_PROJECT['license']}",
        f"Requires-Python: {_PROJECT['requires-python']}",
        *fields,
        "Description-Content-Type: text/markdown",
    ]
    return "\n".join([*lines, "", (ROOT / _PROJECT["readme"]).read_text(encoding="utf-8")])


def write_dist_info(folder: Path, requirement: str) -> Path:
    info = folder / f"{_STEM}.dist-info"
    info.mkdir(exist_ok=True)
    needs = [requirement, *PYPROJECT["tool"]["tenon"]["dependencies"]]
    metadata = _metadata(f"Requires-Dist: {each}" for each in needs)
    (info / "METADATA").write_text(metadata, encoding="utf-8")
    return info


def write_wheel(staged: Path, folder: Path, requirement: str, tag: str) -> str:
    """`staged` is what stage.sh made, and is changed."""
    (staged / "torch_tenon.dist-info").rename(staged / f"{_STEM}.dist-info")
    info = write_dist_info(staged, requirement)
    (info / "WHEEL").write_text(
        f"Wheel-Version: 1.0\nGenerator: tenon_backend\nRoot-Is-Purelib: false\nTag: {tag}\n"
    )
    # Python leaves bytecode in a site that has been used.
    files = [path for path in staged.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    archive, record = io.BytesIO(), io.StringIO()
    rows = csv.writer(record, lineterminator="\n")
    with zipfile.ZipFile(archive, "w") as wheel:

        def add(name: str, data: bytes | str, mode: int = 0o644) -> None:
            entry = zipfile.ZipInfo(name)  # With a fixed date, so equal builds give equal wheels.
            entry.external_attr = (0o100000 | mode) << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)

        for path in sorted(files, key=lambda path: (path.is_relative_to(info), path)):
            name, data = path.relative_to(staged).as_posix(), path.read_bytes()
            # Bazel marks all that it makes as executable.
            add(name, data, 0o755 if data.startswith((b"\x7fELF", b"#!")) else 0o644)
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")
            rows.writerow([name, f"sha256={digest.decode()}", len(data)])
        rows.writerow([f"{info.name}/RECORD", "", ""])
        add(f"{info.name}/RECORD", record.getvalue())
    return _publish(archive, folder, f"{_STEM}-{tag}.whl")


def write_sdist(folder: Path) -> str:
    if (ROOT / "PKG-INFO").exists():  # This is an unpacked one, and has no git.
        paths = [path for path in ROOT.rglob("*") if path.name != "PKG-INFO"]
    else:
        listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT)
        paths = [ROOT / os.fsdecode(name) for name in listed.split(b"\0")]
    archive, metadata = io.BytesIO(), _metadata(["Dynamic: Requires-Dist"]).encode()
    with tarfile.open(fileobj=archive, mode="w:gz", format=tarfile.PAX_FORMAT) as sdist:
        for path in sorted(path for path in paths if path.is_file()):
            sdist.add(path, f"{_STEM}/{path.relative_to(ROOT)}")
        entry = tarfile.TarInfo(f"{_STEM}/PKG-INFO")
        entry.size = len(metadata)
        sdist.addfile(entry, io.BytesIO(metadata))
    return _publish(archive, folder, f"{_STEM}.tar.gz")


def _publish(archive: io.BytesIO, folder: Path, name: str) -> str:
    """An earlier archive stays whole until this one is."""
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f".{name}.partial"
    partial.write_bytes(archive.getbuffer())
    partial.replace(folder / name)
    return name
