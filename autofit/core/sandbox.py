"""What kept a job's trials from changing the user's files."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SandboxFacts:
    tier: str
    cannot_stop: str
    why_not_stronger: str = ""
