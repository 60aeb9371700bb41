"""Unity games over the ML-Agents gRPC protocol: the Editor, local builds and builds on a cluster."""
