"""The peak rate that MFU is a share of. A plan can do with the rate of a GPU's near relative, and this cannot."""

import re

from autofit.hardware import catalog

# All that a driver's name may have beside the model. Any other word, such as MIG, Ti, Laptop, Max-Q or a vGPU's
# profile, marks a slice or a variant with another rate. So does Server, whose rate in the catalog is an estimate.
_PLAIN_WORD = re.compile(
    r"NVIDIA|TESLA|GEFORCE|RTX|AMD|INSTINCT|OAM|SXM\d|PCIE|NVL|AC|ACTIVE|HBM3E?|3E|\d+GB?|"
    r"ADA|GENERATION|PRO|BLACKWELL|WORKSTATION|EDITION"
)
# Dense TFLOP/s in plain 32 bits, by the catalog's name without its size.
_FP32 = {
    **dict.fromkeys(("A100", "A100PCIe", "A800", "A800PCIe"), 19.5),
    **dict.fromkeys(("H100", "H800", "H200", "GH200"), 67),
    **dict.fromkeys(("H100PCIe", "H800PCIe"), 51),
    **{"MI300X": 163.4, "L40S": 91.6, "L40": 90.5, "L4": 30.3, "A40": 37.4, "A10": 31.2, "A6000": 38.7},
    **{"4090": 82.6, "3090": 35.6, "V100": 15.7, "V100PCIe": 14, "V100S": 16.4, "T4": 8.1},
}


def teraflops(name: str, dtype: str | None, has_tf32: bool) -> float | None:
    """Dense, of the GPU that its driver calls `name`, when it computes in torch's `dtype`. None if it is not known."""
    card = catalog.named(name)
    other_words = [word for word in re.findall(r"[A-Z0-9]+", name.upper()) if not _PLAIN_WORD.fullmatch(word)]
    if card is None or len(other_words) > 1:
        return None
    has_new_types = card.capability >= 8
    if dtype == "float16" or (dtype == "bfloat16" and has_new_types):
        return card.teraflops
    if dtype != "float32":
        return None
    return card.teraflops / 2 if has_tf32 and has_new_types else _FP32.get(card.name.partition("-")[0])
