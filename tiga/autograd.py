"""Gradients of native tensors."""

from tiga.tensors.autograd import JointAutogradPlan, grad, grad_mlir, joint_plan, value_and_grad

__all__ = ["JointAutogradPlan", "grad", "grad_mlir", "joint_plan", "value_and_grad"]
