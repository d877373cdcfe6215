"""`record.json`: what a run was, and what came of it."""

from typing import Any

from lightning_interventions.files import as_stored
from lightning_interventions.layers.feedback import forward_parameters
from lightning_interventions.models.classifier import Classifier
from lightning_interventions.reproducibility.digest import digest
from lightning_interventions.sparsity.masks import masks

from .costs import Ledger
from .protocol import protocol_violations
from .run_files import FORMAT_VERSION, SEAL, seal_of


def make_record(
    manifest: dict[str, Any],
    outcome: dict[str, Any],
    classifier: Classifier,
    ledger: Ledger,
    diagnostics: dict[str, Any],
    resets: list[Any],
) -> dict[str, Any]:
    """`outcome` has the status, its reason, and the test results."""
    config, network = manifest["config"], classifier.network
    active = list(masks(network).values())
    record = {
        "format_version": FORMAT_VERSION,
        "method": config["method"]["name"],
        "depth": config["depth"],
        "seed": config["seed"],
        **outcome,
        "weights_sha256": digest(tensor for _, tensor in sorted(network.state_dict().items())),
        "protocol_violations": [],
        "diagnostics": diagnostics,
        "counters": ledger.counters(classifier),
        "parameters": sum(parameter.numel() for parameter in forward_parameters(network).values()),
        "sparsity": 1 - sum(int(m.sum()) for m in active) / sum(m.numel() for m in active) if active else 0.0,
        "optimizer_resets": resets,
        "wall_seconds": ledger.seconds,
        **{key: value for key, value in manifest.items() if key != "format_version"},
    }
    record["protocol_violations"] = protocol_violations(record)
    return record | {SEAL: seal_of(as_stored(record))}
