"""The demo, on a tiny model."""

import contextlib
import io
import json
import os
import re
import signal
import subprocess
import sys
import unicodedata
from unittest import mock

import pytest
import torch.distributed as dist

from demo.checkpoints import DamagedError, verify
from demo.text import read_text
from examples import train_fsdp
from tests import ranks
from tests.support import child_environment, once

pytestmark = once

TINY = ["--width=32", "--layers=1", "--context=16", "--batch=8", "--sample=5", "--lr=0.02"]
TEXT = "A café’s naïve menu.\nÜber 3 crêpes!\n\n" * 8 + "Fin."  # noqa: RUF001


def demo(*arguments, **settings):
    return subprocess.run(
        [sys.executable, train_fsdp.__file__, *TINY, *arguments],
        env=child_environment(**settings),
        capture_output=True,
        text=True,
        timeout=280,
    )


def train(rank, world, *arguments):
    args = train_fsdp.parse_arguments([*TINY, *arguments])
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        loss = train_fsdp.run(args, train_fsdp.load_text(args))
    return loss, printed.getvalue()


def run(folder, *arguments, world=2, driver="host"):
    options = [f"--checkpoint-dir={folder}", *arguments]
    return ranks.run(train, *options, world=world, driver=driver)[0]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_script_starts_its_ranks_trains_resumes_and_writes(tmp_path):
    done = demo("--steps=30", f"--checkpoint-dir={tmp_path}")
    assert (done.returncode, done.stderr) == (0, "")
    progress = r"step +\d+/30  loss (\S+) +[1-9][\d,]* tokens/s  tenon memory \d+ MiB"
    losses = [float(loss) for loss in re.findall(progress, done.stdout)]
    assert losses[0] > 5
    assert losses[-1] < 3.5
    assert re.search(r"Saved \S+step-15\n.*\nResumed from \S+step-15\n", done.stdout)
    assert re.search(r"Held-out loss [23]\..*\nSample:\n.{20,}", done.stdout)
    assert [path.name for path in tmp_path.glob("*/[!.]*")] == ["step-30"]


@pytest.mark.parametrize(
    ("precision", "driver", "tolerance"),
    [
        ("fp32", "host", 1e-4),
        ("bf16", "host", 0.03),
        ("fp16", "host", 0.01),
        ("fp16", "sim3", 0.01),
    ],
)
def test_the_loss_is_that_of_one_cpu_rank(tmp_path, precision, driver, tolerance):
    want, _ = run(tmp_path, "--steps=6", "--device=cpu", world=1)
    got, _ = run(tmp_path, "--steps=6", f"--precision={precision}", driver=driver)
    assert got == pytest.approx(want, abs=tolerance)


def train_straight_through(rank, world, *arguments):
    args = train_fsdp.parse_arguments([*TINY, *arguments])
    mesh = dist.init_device_mesh("tenon", (world,))
    trainer = train_fsdp.Trainer(args, train_fsdp.load_text(args), mesh)
    trainer.train(until=args.steps)
    return trainer.evaluate()


def die_in_the_second_save(rank, world, *arguments):
    save = train_fsdp.dcp.save

    def save_and_die(state, checkpoint_id):
        save(state, checkpoint_id=checkpoint_id)
        if state["step"] == 4:
            os.truncate(checkpoint_id / f"__{rank}_0.distcp", 100)
            os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(train_fsdp.dcp, "save", save_and_die):
        train(rank, world, *arguments)


def test_a_run_killed_during_a_save_resumes_to_the_undisturbed_loss(tmp_path):
    options = ["--steps=8", "--save-every=2", "--dropout=0.2", "--precision=fp16"]
    straight = f"--checkpoint-dir={tmp_path / 'straight'}"
    want = ranks.run(train_straight_through, *options, straight, driver="host")[0]
    with ranks.Ranks(2, "host") as doomed:
        doomed.start(die_in_the_second_save, *options, f"--checkpoint-dir={tmp_path}")
        for process in doomed.processes:
            process.join(200)
        assert -signal.SIGKILL in [process.exitcode for process in doomed.processes]
    assert {path.name for path in tmp_path.glob("tenon-fp16/*")} == {"step-2", "partial"}
    got, printed = run(tmp_path, *options)
    assert re.match(r"Resumed from \S+step-2\n", printed)
    assert got == want


def test_a_finished_run_says_so_and_can_go_on_with_other_ranks(tmp_path):
    loss, _ = run(tmp_path, "--steps=2", world=1)
    before = contents(tmp_path)
    again, printed = run(tmp_path, "--steps=2")
    assert "That run has finished its 2 steps. Raise --steps" in printed
    assert (again, contents(tmp_path)) == (pytest.approx(loss, abs=1e-5), before)
    assert run(tmp_path, "--steps=4")[0] < loss


@pytest.fixture
def complaint(monkeypatch, tmp_path):
    """Runs the script's checks, which must end it with one line."""

    def complain(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["train_fsdp.py", *TINY, *arguments])
        monkeypatch.setattr(train_fsdp, "launch", pytest.fail)
        with pytest.raises(SystemExit) as ended:
            train_fsdp.main()
        (line,) = ended.value.code.splitlines()
        return line

    return complain


def test_a_checkpoint_that_does_not_fit_is_refused_and_kept(tmp_path, complaint):
    run(tmp_path / "checkpoints", "--steps=1")
    (tmp_path / "other.txt").write_text(TEXT)
    before = contents(tmp_path)
    assert "step-1 is for another model (--width 32 " in complaint("--width=64")
    assert "step-1 is for another text" in complaint("--text=other.txt")
    assert contents(tmp_path) == before
    os.truncate(tmp_path / "checkpoints/tenon-fp32/step-1/__1_0.distcp", 10)
    assert re.search(
        "step-1 is damaged.*__1_0.distcp has 10 bytes, and was saved with", complaint()
    )


def zero(file, offset, count):
    data = file.read_bytes()
    file.write_bytes((data[:offset] + bytes(count) + data[offset + count :])[: len(data)])


@pytest.fixture(params=["current", "released"])
def checkpoint(request, tmp_path):
    """Version 0.1.0 wrote the same files, with only these three entries in run.json."""
    run(tmp_path / "checkpoints", "--steps=1")
    path = tmp_path / "checkpoints/tenon-fp32/step-1"
    if request.param == "released":
        saved = json.loads((path / "run.json").read_text())
        kept = {key: saved[key] for key in ("model", "text", "files")}
        (path / "run.json").write_text(json.dumps(kept))
    return path


def test_a_whole_checkpoint_resumes(tmp_path, checkpoint):
    verify(checkpoint)
    assert run(tmp_path / "checkpoints", "--steps=2")[1].startswith(f"Resumed from {checkpoint}\n")


def test_a_zeroed_block_in_a_weight_is_named_and_kept(tmp_path, checkpoint, complaint):
    places = train_fsdp.dcp.FileSystemReader(checkpoint).read_metadata().storage_data
    place = next(each for index, each in places.items() if index.fqn == "model.head.weight")
    zero(checkpoint / place.relative_path, place.offset + place.length // 2, 4096)
    before = contents(tmp_path)
    cause = f"model.head.weight in {place.relative_path} fails its checksum"
    assert re.search(f"step-1 is damaged.*: {cause}", complaint())
    assert contents(tmp_path) == before


def test_a_zeroed_block_is_found_in_any_part_of_any_file(checkpoint):
    for file, whole in contents(checkpoint).items():
        blocks = range(0, len(whole), 4096)
        for offset in {*blocks[:: len(blocks) // 8 + 1], blocks[-1]}:
            zero(file, offset, 4096)
            if file.read_bytes() != whole:  # An unused token's moments are zeros already.
                with pytest.raises(DamagedError, match=re.escape(file.name)):
                    verify(checkpoint)
            file.write_bytes(whole)


def test_metadata_that_changed_but_still_decodes_is_refused(tmp_path, complaint):
    run(tmp_path / "checkpoints", "--steps=1")
    file = tmp_path / "checkpoints/tenon-fp32/step-1/.metadata"
    file.write_bytes(file.read_bytes().replace(b"rng1", b"rng7"))
    assert ".metadata fails its checksum" in complaint()


def test_the_sample_is_printed_in_an_ascii_locale(tmp_path):
    (tmp_path / "in.txt").write_text(TEXT, encoding="utf-8")
    files = [f"--text={tmp_path}/in.txt", f"--checkpoint-dir={tmp_path}"]
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = demo("--steps=1", "--ranks=1", *files, **ascii_only)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Sample:\nA caf\\xe9\\u2019s na" in done.stdout


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (b"", ["--text=absent.txt"], "absent.txt does not exist"),
        (b"", ["--text=."], ". is not a regular file"),
        (b"", [], "in.txt is empty"),
        (b"\xef\xbb\xbf \r\n", [], "in.txt is empty"),
        (b"Brief.", [], "in.txt is too short: it has 6 bytes, and --context 16 needs 170"),
        (TEXT.encode("cp1252"), [], "in.txt is not utf-8 text (at byte 5). Save it as UTF-8, or"),
        (TEXT.encode("utf-16")[:-1], [], "in.txt is not utf-16 text"),
        (b"ELF binary\0\0" * 50, [], "NUL characters"),
        (b"text", ["--encoding=zip"], "there is no text encoding 'zip'"),
        (TEXT.encode(), ["--checkpoint-dir=in.txt"], "Not a directory: 'in.txt"),
        (b"", ["--stpes=3"], "unrecognized arguments: --stpes=3"),
        (b"", ["--precision=fp8"], "invalid choice: 'fp8'"),
        (b"", ["--steps=0"], "--steps must be at least 1"),
        (b"", ["--lr=nan"], "--lr must be at least 0"),
        (b"", ["--width=40"], "--width must be a multiple of 32"),
        (b"", ["--ranks=3"], "--batch 8 cannot be shared equally among 3 ranks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line(tmp_path, complaint, data, arguments, message):
    (tmp_path / "in.txt").write_bytes(data)
    assert message in complaint("--text=in.txt", *arguments)


@pytest.mark.parametrize("environment", [{}, {"RANK": "0"}], ids=["launcher", "rank"])
def test_a_folder_that_another_run_is_using_is_refused(tmp_path, complaint, environment):
    args = train_fsdp.parse_arguments([f"--checkpoint-dir={tmp_path}/checkpoints"])
    first = train_fsdp.Checkpoints(args, b"")
    first.check()
    with open(first.claim(), "w"), mock.patch.dict(os.environ, environment):
        assert "another run is using checkpoints/tenon-fp32. Stop it" in complaint()
    os.close(first.claim())


def exit_message(rank, world, *arguments):
    with mock.patch.object(sys, "argv", ["demo", *arguments]), pytest.raises(SystemExit) as ended:
        train_fsdp.main()
    return ended.value.code


def test_a_missing_driver_gets_one_line(tmp_path):
    with ranks.Ranks(1, backend=None, TENON_DRIVER="nonesuch") as process:
        (message,) = process.run(exit_message, f"--checkpoint-dir={tmp_path}")
        (line,) = (process.log(0) + message).splitlines()
    assert "'nonesuch' names no driver" in line


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"], ids=repr)
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["plain", "marked"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, encoding, mark, ending):
    saved = mark + unicodedata.normalize("NFD", TEXT + "\n").replace("\n", ending)
    (tmp_path / "in.txt").write_bytes(saved.encode(encoding))
    assert read_text(tmp_path / "in.txt") == TEXT


def test_a_legacy_encoding_can_be_named(tmp_path):
    (tmp_path / "in.txt").write_bytes(TEXT.encode("cp1252"))
    assert read_text(tmp_path / "in.txt", "cp1252") == TEXT
