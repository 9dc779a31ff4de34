"""The example, and the examples of docs/hugging-face.md."""

import re
import shutil

import pytest

from tests.docs import ROOT, blocks, run_command
from tests.hugging_face.models import TEXT
from tests.support import once

pytestmark = once

PAGE = "hugging-face.md"
COMMANDS = blocks(PAGE, "sh")[0].splitlines()


@pytest.fixture
def folder(tmp_path, pretrained, monkeypatch):
    """Where the pretrained model's name finds a tiny one, and nothing is downloaded."""
    shutil.copytree(pretrained, tmp_path / "distilbert/distilgpt2")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "book.txt").write_text(TEXT)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def finetune(*arguments):
    from examples import finetune

    return finetune.run(finetune.parse_arguments(["--context=16", *arguments]))


def perplexities(done):
    found = re.search(r"perplexity on tenon:0: (\S+) before, (\S+) after", done.stdout)
    return float(found[1]), float(found[2])


@pytest.mark.parametrize("code", blocks(PAGE, "python"), ids=["loop", "inference"])
def test_the_pages_code(folder, code):
    exec(code, {})


@pytest.mark.parametrize("command", COMMANDS, ids=["one rank", "fsdp"])
def test_the_pages_commands(folder, command):
    before, after = perplexities(run_command(command, folder))
    assert after < before


@pytest.mark.sweep
@pytest.mark.timeout(900)
def test_distilgpt2_learns_the_style_of_the_licence(tmp_path):
    launch = f"torchrun --standalone --nproc-per-node 2 {ROOT}/examples/finetune.py {ROOT}/LICENSE"
    done = run_command(f"{launch} --fsdp --steps 6 --batch 2 --context 32", tmp_path, timeout=850)
    before, after = perplexities(done)
    print(f"perplexity: {before} before, {after} after")
    assert after < 0.95 * before


def test_it_learns_saves_a_loadable_model_and_resumes_to_the_same_loss(folder):
    from transformers import pipeline

    options = ["book.txt", "--steps=30", "--save-every=20", "--lr=0.02"]
    before, after = finetune(*options)
    assert after < before / 4
    completed = pipeline("text-generation", "finetuned")(
        "A tenon is cut", do_sample=False, max_new_tokens=3
    )
    assert completed[0]["generated_text"].endswith("on the end")
    with pytest.raises(Exception, match="finetuned holds another run"):
        finetune(*options)
    shutil.rmtree("finetuned/checkpoint-30")
    assert finetune(*options, "--resume") == (before, after)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.txt"], "cannot read absent.txt"),
        (["distilbert/distilgpt2/model.safetensors"], "as UTF-8 text"),
        (["/dev/null"], "the text has 0 tokens"),
        (["book.txt", "--context=129"], "--context must be between 2 and 128"),
        (["book.txt", "--model=examples"], "cannot load the model examples"),
        (["book.txt", "--resume"], "no checkpoint in finetuned"),
        (["book.txt", "--output=book.txt"], "is not a folder"),
        (["book.txt", "--fsdp"], "needs several ranks"),
    ],
)
def test_a_mistake_is_named(folder, arguments, message):
    from examples.finetune import UsageError

    with pytest.raises(UsageError, match=message):
        finetune(*arguments)
