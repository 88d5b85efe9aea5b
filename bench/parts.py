"""The ablation of `hybrid`: each of its parts taken away, and each of the papers' other stages put in."""

from dataclasses import replace
from typing import Any

from ..model.config import HYBRID
from .published import Table

_CHANGES: dict[str, tuple[str, dict[str, Any]]] = {
    "stride-8": ("Strides 8 to 64, fused level with level", {"strides": (8, 16, 32, 64), "clfm_source": "same"}),
    "no-norms": ("No batch norms in the pyramids", {"fpn_norm": False}),
    "no-sde": ("No DCT gate", {"sde": False}),
    "no-gsa": ("No shift alignment", {"gsa": 0}),
    "no-clfm": ("No wavelet fusion", {"clfm": "none"}),
    "no-ccm": ("No window attention", {"ccm": False}),
    "no-trust": ("Concatenation for the trust gate", {"trust": False}),
    "geoshape": ("GeoShape for ranked assignment", {"assignment": "geoshape"}),
    "unsigned": ("Unsigned distance bins", {"head": "gfl"}),
    "two-towers": ("The papers' two towers", {"tower": "two", "tower_depth": 4}),
    "pgf": ("QPE and PGF for the trust gate", {"trust": False, "qpe": True, "pgf": "both"}),
    "dasr": ("With AAM, DSR and the KL term", {"aam": "offsets", "dsr": True, "kl_weight": 0.1}),
}
MODELS = {"hybrid": HYBRID} | {f"hybrid-{name}": replace(HYBRID, **change) for name, (_, change) in _CHANGES.items()}
TABLE = Table(
    "The parts of hybrid",
    {"hybrid": ("hybrid", None)} | {label: (f"hybrid-{name}", None) for name, (label, _) in _CHANGES.items()},
)
