"""The OpenVINO engine: a graph that is built straight from the weights."""
