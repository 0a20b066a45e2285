"""Reranking and confidence calibration, fitted after the network is trained."""
