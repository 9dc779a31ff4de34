"""The text to train on."""

import argparse
import json
import unicodedata
from pathlib import Path

from demo.options import UsageError

HELD_OUT = 10  # The last tenth of the text is never trained on.


def python_manual() -> str:
    """The prose of Python's help topics. Many repeat a paragraph, which would flatter the loss."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(each.split()) for each in "\n\n".join(topics.values()).split("\n\n"))
    prose = (each for each in paragraphs if each.endswith(".") and ">>>" not in each)
    return "\n".join(dict.fromkeys(prose))


def read_text(path: Path, encoding: str | None = None) -> str:
    """The same text whatever the file's byte order mark, Unicode encoding and line endings."""
    if not path.is_file():
        raise UsageError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}")
    data = path.read_bytes()
    encoding = encoding or json.detect_encoding(data)
    fix = "Save it as UTF-8, or name its encoding, as in --encoding cp1252"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not {encoding} text (at byte {error.start}). {fix}") from None
    except LookupError:
        raise UsageError(f"--encoding: there is no text encoding {encoding!r}") from None
    if "\0" in text:
        raise UsageError(f"{path} is not {encoding} text (it has NUL characters). {fix}")
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").strip()
    if not text:
        raise UsageError(f"{path} is empty")
    return unicodedata.normalize("NFC", text)


def load_text(args: argparse.Namespace) -> bytes:
    text = (read_text(args.text, args.encoding) if args.text else python_manual()).encode()
    needed = HELD_OUT * (args.context + 1)
    if len(text) < needed:
        raise UsageError(
            f"{args.text or 'the built-in text'} is too short: it has {len(text)} bytes, and "
            f"--context {args.context} needs {needed}"
        )
    return text
