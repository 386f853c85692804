"""Reading text files that a user has edited."""

from pathlib import Path

from cxrd_models.errors import SetupError


def read_utf8_file(path: Path) -> str:
    """Return the text at `path` without a byte order mark. Raise SetupError if it has another encoding."""
    content = path.read_bytes()
    if b"\0" in content:  # With or without a byte order mark, ASCII in these encodings has zero bytes.
        raise SetupError(f"{path} is UTF-16 or UTF-32, as Notepad and PowerShell can write; save it as UTF-8")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line_number}, is not UTF-8; save the file as UTF-8") from None
