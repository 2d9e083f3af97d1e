"""Cards by name, for planning where there is none. The rates are NVIDIA's and AMD's published peaks."""

import dataclasses
import re
from dataclasses import dataclass

from autofit.core.errors import UsageError
from autofit.core.units import GiB, parse_size

MOST_GPUS = 16384
_USABLE = 0.99  # the driver keeps the rest


@dataclass(frozen=True)
class Card:
    name: str
    gib: float
    teraflops: float  # dense, in 16 bits with 32-bit sums
    memory_gb_per_second: float
    link_gb_per_second: float  # to the node's other cards, one way
    capability: int = 8

    @property
    def capacity_bytes(self) -> int:
        return int(self.gib * GiB * _USABLE)


# The "48 GB" cards that keep ECC in their memory have 45 GiB, and the L4 and A10 have 22.5. Other sizes that
# differ from the name are nvidia-smi's. PCIe cards are taken to have no NVLink bridge, except those sold as NVL.
# A name that states no size or form means the first of its kind here.
CARDS = (
    Card("A100-80GB", 80, 312, 2039, 300),
    Card("A100-40GB", 40, 312, 1555, 300),
    Card("A100PCIe-80GB", 80, 312, 1935, 16),
    Card("A100PCIe-40GB", 40, 312, 1555, 16),
    Card("A800-80GB", 80, 312, 2039, 200),
    Card("A800PCIe-80GB", 80, 312, 1935, 16),
    Card("A800PCIe-40GB", 40, 312, 1555, 16),
    Card("H100-80GB", 80, 989, 3350, 450, 9),
    Card("H100PCIe-80GB", 80, 756, 2000, 32, 9),
    Card("H100NVL-94GB", 94, 835, 3900, 300, 9),
    Card("H800-80GB", 80, 989, 3350, 200, 9),
    Card("H800PCIe-80GB", 80, 756, 2000, 32, 9),
    Card("H800NVL-94GB", 94, 835, 3900, 200, 9),
    Card("H200-141GB", 141, 989, 4800, 450, 9),
    Card("H200NVL-141GB", 141, 835, 4800, 450, 9),
    Card("GH200-96GB", 95.5, 989, 4000, 450, 9),
    Card("GH200-144GB", 143.3, 989, 4900, 450, 9),
    Card("H20-96GB", 96, 148, 4000, 450, 9),
    Card("H20-141GB", 141, 148, 4800, 450, 9),
    Card("B200-180GB", 180, 2250, 7700, 900, 10),
    Card("GB200-186GB", 185, 2500, 8000, 900, 10),
    Card("B300-288GB", 268.5, 2250, 8000, 900, 10),
    Card("GB300-288GB", 277.5, 2500, 8000, 900, 10),
    Card("MI300X-192GB", 192, 1307, 5300, 448, 9),
    Card("PRO6000-96GB", 95.5, 504, 1792, 32, 12),
    Card("PRO6000Server-96GB", 95.5, 468, 1597, 32, 12),  # its rate is estimated from its lower clock
    Card("L40S-48GB", 45, 362, 864, 16),
    Card("L40-48GB", 45, 181, 864, 16),
    Card("L20-48GB", 45, 119.5, 864, 16),
    Card("A40-48GB", 45, 150, 696, 16),
    Card("A30-24GB", 24, 165, 933, 16),
    Card("A6000-48GB", 48, 155, 768, 16),
    Card("6000Ada-48GB", 48, 364, 960, 16),
    Card("A5000-24GB", 24, 111, 768, 16),
    Card("A10-24GB", 22.5, 125, 600, 16),
    Card("A10G-24GB", 22.5, 70, 600, 16),
    Card("L4-24GB", 22.5, 121, 300, 16),
    Card("5090-32GB", 32, 209, 1792, 32, 12),
    Card("4090-24GB", 24, 165, 1008, 12),
    Card("3090-24GB", 24, 71, 936, 12),
    Card("V100-32GB", 32, 125, 900, 150, 7),
    Card("V100-16GB", 16, 125, 900, 150, 7),
    Card("V100PCIe-32GB", 32, 112, 900, 8, 7),
    Card("V100PCIe-16GB", 16, 112, 900, 8, 7),
    Card("V100S-32GB", 32, 130, 1134, 8, 7),
    Card("T4-16GB", 15, 65, 320, 8, 7),
)
USUAL = CARDS[0]
_FORMS = ("NVL", "PCIE", "SERVER")
# From what NVML, SLURM and people call a card to the words of the names above.
_RESPELLINGS = (
    ("_|RTX", " "),
    (r"A?6000\W*ADA", "6000ADA"),
    (r"PRO\W*6000|6000\W*PRO", "PRO6000"),
    (r"\bH20\W*3E\b", "H20 141GB"),
    (r"GH200\W*(120|240|480)\s*GB?", "GH200"),  # that is the memory of its CPU
    (r"\bACTIVE\b", "PCIE"),
    (rf"(?<=\d)({'|'.join(_FORMS)})", r" \1"),
)


def _family(name: str) -> list[Card]:
    return [card for card in CARDS if card.name.upper().partition("-")[0] == name]


def named(text: str) -> Card | None:
    """Also by the name that NVML gives, such as "NVIDIA A100-SXM4-40GB"."""
    spelled = text.upper()
    for pattern, replacement in _RESPELLINGS:
        spelled = re.sub(pattern, replacement, spelled)
    words = re.split(r"\W+", spelled)
    with_form = [word + form for word in words for form in _FORMS if form in words]
    family = next(filter(None, map(_family, [*with_form, *words])), None)
    if family is None:
        return None
    sizes = re.findall(r"(\d{1,4})\s*GI?B?\b", spelled)
    if not sizes:
        return family[0]
    stated = sizes[-1]  # a MIG slice's size follows its card's, as in "A100-SXM4-40GB MIG 1g.5gb"
    resized = dataclasses.replace(family[0], name=text.strip(), gib=int(stated))
    return next((card for card in family if card.name.endswith(f"-{stated}GB")), resized)


def of_size(size_bytes: int) -> Card:
    """Its speed is not known, and taken for an A100's."""
    return dataclasses.replace(USUAL, name=f"{size_bytes / GiB:.4g}GiB", gib=size_bytes / GiB)


def parse(text: str) -> tuple[int | None, Card]:
    """ "8xA100-80GB", "8x48GiB", or a card alone."""
    text = text[:200].strip()
    match = re.fullmatch(r"(?P<count>\d{1,9})\s*[x×*]\s*(?P<kind>.*)", text, re.I | re.S)
    match = match or re.fullmatch(r"(?:gpu:)?(?P<kind>.+?)(?::|\s[x×]\s*)(?P<count>\d{1,9})", text, re.I)  # SLURM's
    count, kind = (int(match["count"]), match["kind"]) if match else (None, text)
    if count is not None and not 0 < count <= MOST_GPUS:
        raise UsageError(f"cannot plan for {count} GPUs", f"give from 1 to {MOST_GPUS:,}.")
    if re.fullmatch(r"[\d.]+\s*[GM]I?B?", kind, re.I):  # cards are sold in binary gigabytes
        return count, of_size(parse_size(re.sub(r"(?i)i?b$", "", kind)))
    card = named(kind)
    has_bare_number = re.search(r"(?i)(?<![\w.])\d{1,3}(?![\w.]|\s*G)", kind)  # it may be a count or a size
    if card is None or has_bare_number:
        known = ", ".join(card.name for card in CARDS)
        raise UsageError(f"there is no card named {kind!r}", f"give its size, as in 8x48GiB, or one of {known}.")
    return count, card


def limited_to(capacity_bytes: int) -> Card:
    return dataclasses.replace(of_size(capacity_bytes), gib=capacity_bytes / GiB / _USABLE)
