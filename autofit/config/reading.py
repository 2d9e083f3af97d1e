"""From a config file's bytes to a Document, with every fault on the way named by line and cure."""

import re
from pathlib import Path

from autofit.config.diagnostics import Diagnostic
from autofit.config.document import Document, SyntaxFaultError
from autofit.core.errors import UsageError
from autofit.core.units import MiB
from autofit.secrets.hiding import hide_in_broken_line

LARGEST_BYTES = MiB
MOST_FAULTS = 12
_MENDED_BYTES = 64 * 1024  # each mending parses the whole file again
_STRAIGHT = str.maketrans("“”‘’", "\"\"''")


def read_text(path: Path) -> str:
    try:
        if not path.is_file():
            raise UsageError(f"there is no file {path}", f"check the path; it is taken from {Path.cwd()}.")
        with path.open("rb") as file:
            content = file.read(LARGEST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", "check the file's permissions.") from None
    if len(content) > LARGEST_BYTES:
        raise UsageError(f"{path} is larger than 1 MiB, too large for a config", "keep data in a file of its own.")
    if content[:2] in (b"\xff\xfe", b"\xfe\xff") or b"\0" in content:
        raise UsageError(f"{path} is UTF-16 or not text", "save it as UTF-8.")
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        message = f"{path}, line {line}: byte {content[error.start]:#x} is not UTF-8"
        raise UsageError(message, "save it as UTF-8.") from None


def _cure(path: Path, lines: list[str], at: int) -> tuple[str, dict[int, str]]:
    """The hint for a syntax error in `lines[at]`, and the lines as they would be once it is followed."""
    source = lines[at]
    is_json = path.suffix.lower() == ".json"
    before = next((index for index in reversed(range(at)) if lines[index].strip()), at)
    if source != source.translate(_STRAIGHT):
        return "replace the curly quote with a straight one.", {at: source.translate(_STRAIGHT)}
    if "\xa0" in lines[before] + source:
        hint = "replace the non-breaking space on that line, or the one before it, with a plain one."
        return hint, {index: lines[index].replace("\xa0", " ") for index in (before, at)}
    if source.lstrip().startswith(("```", "//", "#")):
        return "remove that line; it is not part of the format.", {at: "\n"}
    # From Python 3.13 on, the error is at the comma and not at the bracket.
    closes = is_json and re.match(r"\s*[}\]]|[^\n]*,\s*[}\]]", "".join(lines[at : at + 2]))
    comma = next((index for index in (before, at) if re.search(r",\s*[}\]]", "".join(lines[index : at + 2]))), None)
    if closes and comma is not None:
        return "JSON takes no comma after the last entry.", {comma: re.sub(r",(\s*([}\]]|$))", r"\1", lines[comma])}
    if "\t" in source and not is_json:
        return "YAML takes no tabs there; use spaces.", {at: source.replace("\t", "  ")}
    return "mend that line or the one before it; look for a missing quote, bracket, colon or comma.", {}


def _with_line(error: SyntaxFaultError, line: str) -> str:
    message = str(error)
    shown = hide_in_broken_line(line[:2000])
    if shown != line[:2000]:  # YAML takes a password that begins with * or ! for an alias or a tag, and quotes it
        message = re.sub(r"\b(alias|anchor|tag|handle) ['\"].*", r"\1", message)
    return f"{message}\n  {shown[:200]}" if shown else message


def parse(path: Path, text: str) -> tuple[Document | None, list[Diagnostic]]:
    """Where a fault's cure is plain, the rest is read as if it had been made, to find the faults behind it too."""
    faults: list[Diagnostic] = []
    while len(faults) < MOST_FAULTS:
        try:
            return Document(path, text), faults
        except SyntaxFaultError as error:
            lines = [*re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text), ""]
            at = min(error.line, len(lines)) - 1
            hint, mended = _cure(path, lines, at)
            faults.append(Diagnostic(_with_line(error, lines[at].strip()), hint))
            cured = "".join(mended.get(index, line) for index, line in enumerate(lines))
            if cured == text or len(text) > _MENDED_BYTES:
                break
            text = cured
        except UsageError as error:
            return None, [*faults, Diagnostic(str(error), error.hint)]
    return None, faults
