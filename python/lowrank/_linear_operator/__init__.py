"""A LowRankMatrix for linear_operator and GPyTorch. Pickles name the class by this module."""

from .operator import LowRankLinearOperator

__all__ = ["LowRankLinearOperator"]
