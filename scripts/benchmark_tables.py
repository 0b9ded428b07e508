"""The tables of docs/benchmarks.md, as functions of the figures that benchmark.py records."""

from collections.abc import Callable, Mapping

from benchmark_results import Row, Table

_CLASSIFIER_VARIANTS = {
    "`entropy`": "entropy",
    "`percentile`": "percentile",
    "`auto`": "auto",
    "Cache": "cache",
    "ModelOpt": "modelopt",
    "ONNX Runtime": "onnxruntime",
}
_DETECTOR_VARIANTS = {
    "trtcalib": "auto",
    "ModelOpt, entropy": "modelopt",
    "ModelOpt, entropy, tail excluded": "modelopt_entropy_tail",
    "ModelOpt, max, tail excluded": "modelopt_max_tail",
}


def _create_columns(variants: Mapping[str, str], template: str) -> dict[str, str]:
    """Return `template` for each variant, whose name replaces `@`."""
    return {title: template.replace("@", variant) for title, variant in variants.items()}


def _create_ratio(numerator: str, denominator: str, unit: str = "s") -> Callable[[Row], float]:
    return lambda row: row[f"{numerator}_{unit}"] / row[f"{denominator}_{unit}"]


def _compute_run_overhead(row: Row) -> float:
    """The Q/DQ model's inference time stands for that of the simulated cache too."""
    return row["run_s"] / (row["quantize_s"] + row["fp32_s"] + 2 * row["qdq_s"])


_MODEL_COLUMNS = {"INT8 MACs, %": "{auto_int8:.1f}", "Estimated speedup": "{auto_speedup:.2f}"}
TABLES = [
    Table(
        "classifiers",
        "Simulated Top-1 drop / changed predictions, % / KL",
        {
            "FP32 Top-1": "{fp32_top1:.2f}",
            **_create_columns(_CLASSIFIER_VARIANTS, "{@_drop:.2f} / {@_flips:.2f} / {@_kl:.4f}"),
            "KL / better peer's": lambda x: (
                x["auto_kl"] / min(x["modelopt_kl"], x["onnxruntime_kl"])
            ),
            **_MODEL_COLUMNS,
        },
    ),
    Table(
        "classifiers",
        "Seconds",
        _create_columns({"FP32": "fp32", **_CLASSIFIER_VARIANTS}, "{@_s:.1f}"),
    ),
    Table(
        "classifiers",
        "Ratios of times",
        {
            "ModelOpt / `entropy`": _create_ratio("modelopt", "entropy"),
            "ONNX Runtime / `percentile`": _create_ratio("onnxruntime", "percentile"),
            "ModelOpt / `auto`": _create_ratio("modelopt", "auto"),
            "Cache / FP32": _create_ratio("cache", "fp32"),
        },
    ),
    Table("classifiers", "Peak memory, MiB", _create_columns(_CLASSIFIER_VARIANTS, "{@_mib:.0f}")),
    Table(
        "detector",
        "Simulated mAP50-95",
        _create_columns({"FP32": "fp32", **_DETECTOR_VARIANTS}, "{@_map:.2f}") | _MODEL_COLUMNS,
    ),
    Table(
        "detector",
        "Seconds (peak memory, MiB)",
        {
            **_create_columns(_DETECTOR_VARIANTS, "{@_s:.1f} ({@_mib:.0f})"),
            "ModelOpt, entropy / trtcalib": _create_ratio("modelopt", "auto"),
        },
    ),
    Table(
        "run",
        "`run` with mAP, in seconds",
        {
            **_create_columns({"`run`": "run", "`quantize`": "quantize"}, "{@_s:.1f}"),
            **_create_columns({"FP32 inference": "fp32", "Q/DQ inference": "qdq"}, "{@_s:.1f}"),
            "`run` / (`quantize` + inference of three forms)": _compute_run_overhead,
        },
    ),
    Table(
        "commands",
        "Seconds of each command / its Python function, by model and sample count",
        {
            "FP32": "{fp32_s:.1f}",
            **_create_columns(
                {
                    f"`{x}`": x
                    for x in ("quantize", "calibrate", "inspect", "build", "compare", "run")
                },
                "{@_s:.1f} / {@_api_s:.1f}",
            ),
            "`quantize`, MiB": "{quantize_mib:.0f}",
        },
    ),
    Table(
        "depth",
        "`run` on a shallow and a deep residual network, in seconds",
        {
            **_create_columns({"Shallow": "shallow", "Deep": "deep"}, "{@_s:.1f}"),
            "Ratio": _create_ratio("deep", "shallow"),
        },
    ),
    Table(
        "max-drop",
        "`quantize --max-drop`, including its scoring, in seconds",
        {
            **_create_columns({"Default": "default", "`--max-drop`": "budget"}, "{@_s:.1f}"),
            "Excluded layers": "{default_excluded:.0f} and {budget_excluded:.0f}",
            "Ratio": _create_ratio("budget", "default"),
        },
    ),
    Table(
        "memory",
        "Peak memory of `quantize`, MiB",
        {
            "2 cores": "{default_mib:.0f}",
            "32 cores under a quota of 2, simulated": "{quota_mib:.0f}",
            "`--threads 32`": "{threads_mib:.0f}",
            "Quota / 2 cores": _create_ratio("quota", "default", "mib"),
        },
    ),
]
