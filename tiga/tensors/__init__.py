"""The lazy Tensor and its gradients."""
