"""Gradients of native tensors."""

from tiga.tensors.autograd import JointAutogradPlan, grad, joint_plan, value_and_grad

__all__ = ["JointAutogradPlan", "grad", "joint_plan", "value_and_grad"]
