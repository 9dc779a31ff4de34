"""Checkpoints that survive a kill, and that are checked before they are trusted."""

import argparse
import fcntl
import hashlib
import io
import json
import os
import shutil
import zipfile
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from demo.options import UsageError


class DamagedError(Exception):
    """Says which part of a checkpoint is not as it was saved."""


def digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def verify(path: Path) -> dict[str, Any]:
    """Returns the checkpoint's run.json, once every part has proved to be as it was saved.

    torch saves each value as a zip archive with checksums, but does not compare them as it loads.
    """
    part = "run.json"
    try:
        saved: dict[str, Any] = json.loads((path / part).read_bytes())
        for part, size in saved["files"]:
            if (found := (path / part).stat().st_size) != size:
                raise DamagedError(f"{part} has {found} bytes, and was saved with {size}")
        part = ".metadata"
        # Some checkpoints have no digest of it. A lost block still keeps it from being unpickled.
        if "metadata" in saved and saved["metadata"] != digest(path / part):
            raise DamagedError(f"{part} fails its checksum")
        for index, place in dcp.FileSystemReader(path).read_metadata().storage_data.items():
            part = f"{index.fqn} in {place.relative_path}"
            with (path / place.relative_path).open("rb") as file:
                file.seek(place.offset)
                archive = zipfile.ZipFile(io.BytesIO(file.read(place.length)))
            if not archive.namelist() or archive.testzip() is not None:
                raise DamagedError(f"{part} fails its checksum")
    except DamagedError:
        raise
    except OSError as error:
        raise DamagedError(f"{part} cannot be read ({error.strerror})") from None
    except Exception:  # Decoding damaged bytes can raise nearly anything.
        raise DamagedError(f"{part} cannot be decoded") from None
    return saved


class Checkpoints:
    """A folder of `step-N` folders. Each gets its name only once it is whole."""

    def __init__(self, args: argparse.Namespace, text: bytes) -> None:
        self.folder: Path = args.checkpoint_dir / f"{args.device}-{args.precision}"
        self.identity = {
            "model": f"--width {args.width} --layers {args.layers} --context {args.context}",
            "text": f"{len(text)} bytes, SHA-256 {hashlib.sha256(text).hexdigest()[:16]}",
        }

    def all(self) -> list[Path]:
        """Oldest first."""
        whole = [path for path in self.folder.glob("step-*") if path.name[5:].isdecimal()]
        return sorted(whole, key=lambda path: int(path.name[5:]))

    def check(self) -> None:
        """Finds out before training whether this run can resume from the folder and save in it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        fix = "Choose another --checkpoint-dir"
        if not os.access(self.folder, os.W_OK):
            raise UsageError(f"cannot write to {self.folder}. {fix}")
        for path in self.all()[-1:]:
            try:
                saved = verify(path)
            except DamagedError as damage:
                raise UsageError(
                    f"{path} is damaged, or is not this script's: {damage}. {fix}, or delete it"
                ) from None
            for key, ours in self.identity.items():
                if saved.get(key) != ours:
                    raise UsageError(
                        f"{path} is for another {key} ({saved.get(key)}; this run has {ours}). "
                        f"{fix}, or delete it"
                    )

    def claim(self) -> int:
        """Keeps other runs out until the descriptor closes: two would mix their shards."""
        lock = os.open(self.folder / ".lock", os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"another run is using {self.folder}. Stop it, or choose another --checkpoint-dir"
            ) from None
        except OSError:
            pass  # Some network file systems have no locks.
        return lock

    def save(self, state: dict[str, Any]) -> Path:
        partial, path = self.folder / "partial", self.folder / f"step-{state['step']}"
        if dist.get_rank() == 0:
            shutil.rmtree(partial, ignore_errors=True)
        dist.barrier()
        dcp.save(state, checkpoint_id=partial)
        if dist.get_rank() == 0:
            files = [(file.name, file.stat().st_size) for file in partial.iterdir()]
            record = {**self.identity, "files": files, "metadata": digest(partial / ".metadata")}
            with (partial / "run.json").open("w") as file:
                print(json.dumps(record), file=file, flush=True)
                os.fsync(file.fileno())
            partial.rename(path)
            for older in self.all()[:-1]:
                shutil.rmtree(older)
        dist.barrier()
        return path
