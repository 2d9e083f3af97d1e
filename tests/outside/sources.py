"""Other people's files, pinned in sources.yaml and kept in a folder outside this repository."""

import hashlib
import os
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import yaml

PINS = yaml.safe_load(Path(__file__).with_name("sources.yaml").read_text())


@dataclass(frozen=True)
class Source:
    repository: str
    path: str

    @property
    def commit(self) -> str:
        return PINS[self.repository]["commit"]

    def read(self) -> bytes:
        """From the cache, or else from GitHub. Either way the bytes are the pinned ones."""
        name = f"{self.repository}/{self.commit}/{self.path}"
        cached = Path(os.environ.get("OUTSIDE_SCRIPTS") or "~/.cache/autofit-outside").expanduser() / name
        if cached.is_file() and self._is_pinned(content := cached.read_bytes()):
            return content
        url = f"https://raw.githubusercontent.com/{name}"
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                content = response.read()
        except OSError as error:
            raise RuntimeError(f"cannot download {url} ({error}); put a copy at {cached}") from None
        if not self._is_pinned(content):
            raise RuntimeError(f"{url} does not have the sha256 that sources.yaml gives")
        cached.parent.mkdir(parents=True, exist_ok=True)
        cached.write_bytes(content)
        return content

    def _is_pinned(self, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == PINS[self.repository]["files"][self.path]
