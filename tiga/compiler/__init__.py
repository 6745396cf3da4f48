"""The IR, its operations, gradients and fusion. Nothing here touches data."""

from tiga.compiler.specs import Dim, ShapeBinding, ShapeSpecializer, TensorSpec

__all__ = ["Dim", "ShapeBinding", "ShapeSpecializer", "TensorSpec"]
