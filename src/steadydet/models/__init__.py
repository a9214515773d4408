"""Model families, behind one Detector interface."""
