"""The papers' ablation tables: each row's model, and the AP50 that its authors give for RGBTDronePerson."""

from dataclasses import replace
from typing import NamedTuple

from ..model.config import BASELINE, COXNET, QA2FDET, ModelConfig

_PLAIN = replace(QA2FDET, sde=False, ccm=False, qpe=False, pgf="none")


def _coxnet(dasr: bool = True, geoshape: bool = True, clfm: bool = True) -> ModelConfig:
    """The KL term comes and goes with DASR, whose offsets the paper says it supervises."""
    config = replace(COXNET if dasr else BASELINE, assignment="geoshape" if geoshape else "atss")
    return replace(config, clfm="wavelet" if clfm else "none")


# No two are the same model. A name starts with the preset whose paper it is from.
MODELS = {
    "qa2fdet": QA2FDET,
    "qa2fdet-baseline": _PLAIN,
    "qa2fdet-v1": replace(_PLAIN, sde=True),
    "qa2fdet-v2": replace(_PLAIN, sde=True, ccm=True),
    "qa2fdet-v3": replace(QA2FDET, pgf="none"),
    "qa2fdet-v4": replace(QA2FDET, pgf="quality"),
    "qa2fdet-v5": replace(QA2FDET, pgf="difference"),
    "qa2fdet-v6": replace(_PLAIN, sde=True, sde_semantic=False, sde_refine=False),
    "qa2fdet-v7": replace(_PLAIN, sde=True, sde_refine=False),
    **{f"qa2fdet-window-{b}": replace(QA2FDET, ccm_window=b) for b in (2, 8, 16)},
    "coxnet": COXNET,
    "coxnet-baseline": BASELINE,
    "coxnet-dasr": _coxnet(geoshape=False, clfm=False),
    "coxnet-geoshape": _coxnet(dasr=False, clfm=False),
    "coxnet-clfm": _coxnet(dasr=False, geoshape=False),
    "coxnet-no-clfm": _coxnet(clfm=False),
    "coxnet-no-geoshape": _coxnet(geoshape=False),
    "coxnet-no-dasr": _coxnet(dasr=False),
    **{f"coxnet-add-{x}": replace(COXNET, clfm="add", clfm_source=x) for x in ("same", "bilinear", "deconv")},
    "coxnet-no-dsr": replace(COXNET, dsr=False),
    **{f"coxnet-aam-{x}": replace(COXNET, aam=x) for x in ("none", "similarity", "fixed")},
    **{f"coxnet-kl-{x}": replace(COXNET, kl_weight=x) for x in (0.0, 0.5, 1.0)},
    **{f"coxnet-{x}": replace(COXNET, assignment=x) for x in ("iou", "giou", "siwd")},
}


class Table(NamedTuple):
    title: str
    rows: dict[str, tuple[str, float | None]]  # By label: the model, and the paper's AP50 in percent.


TABLES = {
    "qa2fdet-4": Table(
        "QA²FDet's Table 4: its modules",
        {
            "Baseline": ("qa2fdet-baseline", 39.56),
            "V1: SDE": ("qa2fdet-v1", 41.09),
            "V2: SDE, CCM": ("qa2fdet-v2", 41.84),
            "V3: SDE, CCM, QPE": ("qa2fdet-v3", 42.89),
            "V4: V3, PGF by quality": ("qa2fdet-v4", 43.37),
            "V5: V3, PGF by difference": ("qa2fdet-v5", 44.52),
            "QA²FDet": ("qa2fdet", 45.13),
        },
    ),
    "qa2fdet-5": Table(
        "QA²FDet's Table 5: the parts of SDE",
        {
            "Baseline": ("qa2fdet-baseline", 39.56),
            "V6: DCT": ("qa2fdet-v6", 40.08),
            "V7: DCT, semantic gating": ("qa2fdet-v7", 40.72),
            "V1: DCT, semantic gating, refinement": ("qa2fdet-v1", 41.09),
        },
    ),
    "qa2fdet-6": Table(
        "QA²FDet's Table 6: CCM's window",
        {
            "b = 2": ("qa2fdet-window-2", 44.38),
            "b = 4": ("qa2fdet", 45.13),
            "b = 8": ("qa2fdet-window-8", 44.15),
            "b = 16": ("qa2fdet-window-16", 42.07),
        },
    ),
    "coxnet-iv": Table(
        "COXNet's Table IV: its components",
        {
            "Baseline": ("coxnet-baseline", 39.90),
            "DASR": ("coxnet-dasr", 43.00),
            "GeoShape": ("coxnet-geoshape", 41.69),
            "CLFM": ("coxnet-clfm", 44.08),
            "DASR, GeoShape": ("coxnet-no-clfm", 44.07),
            "DASR, CLFM": ("coxnet-no-geoshape", 44.32),
            "GeoShape, CLFM": ("coxnet-no-dasr", 44.94),
            "COXNet": ("coxnet", 46.23),
        },
    ),
    "coxnet-v": Table(
        "COXNet's Table V: the parts of CLFM",
        {
            "Addition": ("coxnet-add-same", 39.89),
            "Higher level": ("coxnet-add-bilinear", 43.92),
            "Higher level, deconvolution": ("coxnet-add-deconv", 45.23),
            "Higher level, deconvolution, DWT": ("coxnet", 46.23),
        },
    ),
    "coxnet-vi": Table(
        "COXNet's Table VI: the parts of DASR",
        {"AAM": ("coxnet-no-dsr", 45.77), "DSR": ("coxnet-aam-none", 41.73), "AAM, DSR": ("coxnet", 46.23)},
    ),
    "coxnet-vii": Table(
        "COXNet's Table VII: ways to align",
        {
            "Similarity transform": ("coxnet-aam-similarity", 40.61),
            "Fixed grid": ("coxnet-aam-fixed", 45.10),
            "AAM": ("coxnet", 46.23),
        },
    ),
    "coxnet-viii": Table(
        "COXNet's Table VIII: the KL term's weight",
        {
            "None": ("coxnet-kl-0.0", 44.78),
            "0.1": ("coxnet", 46.23),
            "0.5": ("coxnet-kl-0.5", 45.37),
            "1.0": ("coxnet-kl-1.0", 44.79),
        },
    ),
    "coxnet-ix": Table(
        "COXNet's Table IX: label assignment",
        {
            "IoU": ("coxnet-iou", 45.41),
            "GIoU": ("coxnet-giou", 44.33),
            "SIWD": ("coxnet-siwd", 45.32),
            "GeoShape": ("coxnet", 46.23),
        },
    ),
}

# The models of QA²FDet's Fig. 7, with its Table 7: AP50 in percent on VTUAV-det, by frames of delay.
DELAYED = {
    "qa2fdet-baseline": {0: 63.30, 1: 60.70, 3: 56.90, 5: 52.80},
    "qa2fdet-v1": {0: 66.51, 1: 64.15, 3: 61.10, 5: 57.68},
    "qa2fdet-v2": {0: 68.08, 1: 66.30, 3: 63.65, 5: 60.95},
    "qa2fdet-v3": {0: 70.29, 1: 68.65, 3: 66.55, 5: 64.15},
    "qa2fdet": {0: 75.00, 1: 73.80, 3: 72.05, 5: 69.80},
}
