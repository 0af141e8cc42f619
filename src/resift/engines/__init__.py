"""What runs an architecture: OpenVINO, PyTorch or transformers."""
