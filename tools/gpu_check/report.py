"""What the runs so far have found. It lives in the folder of logs, and travels as one archive."""

import collections
import dataclasses
import io
import json
import tarfile
import threading
from pathlib import Path
from typing import Any

PASSED, FAILED, ABSENT, UNFINISHED = "passed", "FAILED", "absent", "not done"
MOST_BYTES = 15 * 2**20

_STATE = "state.json"
_TOP = "tenon-gpu-report"
_MOST_LISTED = 8


class BadReportError(Exception):
    pass


@dataclasses.dataclass
class Result:
    part: str
    job: str
    item: str  # A test or a conformance check. It is empty for the job itself.
    verdict: str
    detail: str
    build: str


def _clipped(text: bytes, most: int) -> bytes:
    if len(text) <= most:
        return text
    return text[: most // 2] + b"\n[The middle is left out.]\n" + text[-most // 2 :]


class Report:
    def __init__(self, logs: Path, rehearsal: bool, carried: Path | None = None) -> None:
        self.logs, self.build, self._lock = logs, "", threading.Lock()
        self._state: dict[str, Any] = {"rehearsal": rehearsal, "runs": [], "parts": {}}
        self._results: dict[tuple[str, str, str], Result] = {}
        logs.mkdir(parents=True, exist_ok=True)
        try:
            if (logs / _STATE).exists():
                self._take((logs / _STATE).read_bytes(), logs)
            if carried:
                self._unpack(carried)
        except (OSError, EOFError, tarfile.TarError, ValueError, KeyError, TypeError) as error:
            raise BadReportError(f"{carried or logs} holds no usable report: {error}") from None
        self.facts: dict[str, str] = {}
        self._state["runs"].append(self.facts)

    def _take(self, text: bytes, source: Path) -> bool:
        """False if what is here already has seen more runs."""
        state = json.loads(text)
        if state["rehearsal"] != self._state["rehearsal"]:
            raise BadReportError(
                f"{source} holds the results of {'a rehearsal' if state['rehearsal'] else 'a GPU'}"
                ", which must be kept apart from this run's. Choose another --logs or --resume"
            )
        if len(state["runs"]) < len(self._state["runs"]):
            return False
        results = [Result(**each) for each in state.pop("results")]
        self._results = {(each.part, each.job, each.item): each for each in results}
        self._state = state
        return True

    def _unpack(self, path: Path) -> None:
        with tarfile.open(path) as archive:
            files = {
                Path(member.name).name: file.read()
                for member in archive
                if member.isfile() and (file := archive.extractfile(member))
            }
        if self._take(files[_STATE], path):
            for name, data in files.items():
                (self.logs / name).write_bytes(data)

    def start(self, build: str, forgetting: list[str]) -> None:
        """What failed on another build may have been fixed since, so it is to run again."""
        self.build = self.facts["build"] = build
        self._results = {
            key: each
            for key, each in self._results.items()
            if each.part not in forgetting and (each.verdict != FAILED or each.build == build)
        }
        for part in forgetting:
            self._state["parts"].pop(part, None)

    def plan(self, part: str, jobs: list[str]) -> None:
        self._state["parts"].setdefault(part, {"seconds": 0})["jobs"] = jobs

    def spend(self, part: str, seconds: float) -> None:
        self._state["parts"][part]["seconds"] += seconds

    def record(self, part: str, job: str, item: str, verdict: str, detail: str) -> None:
        with self._lock:
            self._results[part, job, item] = Result(part, job, item, verdict, detail, self.build)

    def is_done(self, part: str, job: str) -> bool:
        return (part, job, "") in self._results

    def items(self, part: str, job: str) -> list[Result]:
        return [each for each in self._of(part) if each.job == job and each.item]

    def _of(self, part: str) -> list[Result]:
        jobs = self._state["parts"].get(part, {}).get("jobs", [])
        with self._lock:
            found = [each for each in self._results.values() if each.part == part]
        return [each for job in jobs for each in found if each.job == job]

    def verdict(self, part: str) -> str:
        verdicts = {each.verdict for each in self._of(part)}
        if FAILED in verdicts:
            return FAILED
        if self.has_work_left(part):
            return UNFINISHED
        return PASSED if PASSED in verdicts else ABSENT

    def has_work_left(self, part: str) -> bool:
        return self._jobs_left(part) != 0

    def _jobs_left(self, part: str) -> int | None:
        if part not in self._state["parts"]:
            return None
        return sum(not self.is_done(part, job) for job in self._state["parts"][part]["jobs"])

    def describe(self, part: str) -> str:
        if (left := self._jobs_left(part)) is None:
            return f"{UNFINISHED}  {part}: it has not started"
        results = self._of(part)
        itemized = {each.job for each in results if each.item}
        # Such a job has a word of its own only if it broke off.
        results = [each for each in results if each.item or each.job not in itemized or each.detail]
        counts = collections.Counter(each.verdict for each in results)
        notes = [f"{counts[each]} {each.lower()}" for each in (PASSED, FAILED, ABSENT)]
        notes += [f"{left} of {len(self._state['parts'][part]['jobs'])} jobs to go"] * (left > 0)
        if self.build and (older := sum(each.build != self.build for each in results)):
            notes.append(f"{older} of these on an earlier build")
        seconds = self._state["parts"][part]["seconds"]
        lines = [f"{self.verdict(part)}  {part}: {', '.join(notes)}; {seconds:.0f} s"]
        failures = [each for each in results if each.verdict == FAILED]
        remarks = [each for each in results if each.verdict != FAILED and each.detail]
        remarks = [each for each in remarks if not each.item or each.detail.endswith(" declined")]
        for each in [*failures[:_MOST_LISTED], *remarks]:
            first = each.detail.partition("\n")[0]
            lines.append(f"    {each.verdict} {each.item or each.job}: {first}"[:300])
        if len(failures) > _MOST_LISTED:
            lines.append(f"    failures.txt has {len(failures) - _MOST_LISTED} more")
        return "\n".join(lines)

    def summary(self, parts: list[str]) -> str:
        title = "A rehearsal, on no GPU" if self._state["rehearsal"] else "The check on a GPU"
        lines, told = [title], set()
        for number, facts in enumerate(self._state["runs"], 1):
            news = [f"{name}: {text}" for name, text in facts.items()]
            if number < len(self._state["runs"]):
                news = [fact.partition("\n")[0] for fact in news]
            lines += [f"  run {number}, {fact}" for fact in news if fact not in told]
            told = set(news)
        return "\n".join([*lines, *map(self.describe, parts)]) + "\n"

    def pack(self, path: Path, parts: list[str]) -> None:
        """An earlier archive stays whole until this one is."""
        with self._lock:
            results = list(self._results.values())
        failures = [
            f"== {each.part}: {each.item or each.job}\n{each.detail}\n"
            for each in results
            if each.verdict == FAILED and each.detail
        ]
        state = json.dumps({**self._state, "results": [vars(each) for each in results]})
        for name, text in {
            "summary.txt": self.summary(parts),
            "failures.txt": "\n".join(failures),
            _STATE: state,
        }.items():
            (self.logs / "partial").write_text(text, errors="replace")
            (self.logs / "partial").replace(self.logs / name)
        names = ["summary.txt", "failures.txt", _STATE, "plugin-*", "*.log"]
        files = {each.name: each for name in names for each in sorted(self.logs.glob(name))}
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        for longest in (2**21, 2**17, 2**13):
            with tarfile.open(partial, "w:gz", compresslevel=5) as archive:
                for name, file in files.items():
                    data = file.read_bytes()
                    data = _clipped(data, longest) if file.suffix == ".log" else data
                    entry = tarfile.TarInfo(f"{_TOP}/{name}")
                    entry.size, entry.mtime = len(data), int(file.stat().st_mtime)
                    archive.addfile(entry, io.BytesIO(data))
            if partial.stat().st_size <= MOST_BYTES:
                break
        partial.replace(path)
