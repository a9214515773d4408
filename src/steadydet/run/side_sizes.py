"""What the processes that show a run hold, with room to spare."""

from steadydet.core.sizes import MIB

DRAWING_BYTES = 90 * MIB  # For a moment, between two steps.
TRACKER_BYTES = {"mlflow": 120 * MIB, "wandb": 160 * MIB}
