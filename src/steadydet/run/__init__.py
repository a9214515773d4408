"""The verbs: plain loops over the lower layers."""
