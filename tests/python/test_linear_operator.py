"""linear_operator's own test mixins, against ours."""

import unittest

import pytest
import torch
from linear_operator.test import linear_operator_test_case as mixins
from lowrank import LowRankMatrix
from support import randn


class Dense:
    seed = 0

    def assertWarnsRegex(self, category, pattern):
        """unittest's own touches every loaded module, and transformers' lazy ones then import."""
        return pytest.warns(category, match=pattern)

    def evaluate_linear_op(self, linear_op):
        A, B, middle, *diagonal = linear_op.representation()
        dense = A @ (middle * B)
        return dense + diagonal[0].squeeze(-1).diag_embed() if diagonal else dense


def leaves(*tensors):
    return [tensor.contiguous().clone().requires_grad_() for tensor in tensors]


class TestSquare(Dense, mixins.LinearOperatorTestCase, unittest.TestCase):
    batch = ()
    should_call_cg = False
    should_test_sample = True

    def create_linear_op(self):
        U = torch.randn(*self.batch, 5, 2)
        A, B, middle, diagonal = leaves(
            U, U.mT, torch.rand(*self.batch, 2) + 0.5, torch.rand(*self.batch, 5) + 2
        )
        return LowRankMatrix(A, B, middle=middle, diagonal=diagonal).to_linear_operator()


class TestSquareBatch(TestSquare):
    batch = (3,)


class TestRectangular(Dense, mixins.RectangularLinearOperatorTestCase, unittest.TestCase):
    def create_linear_op(self):
        A, B, middle = randn((2, 3, 6, 2), (2, 3, 2, 5), (2, 3, 2), grad=True)
        return LowRankMatrix(A, B, middle=middle).to_linear_operator()


def test_solve_of_an_unsymmetric_operator(device):
    A, B, v = randn((6, 2), (2, 6), (6, 3), device=device, dtype=torch.float64)
    M = LowRankMatrix(A, B, diagonal=5.0)
    torch.testing.assert_close(M.to_linear_operator().solve(v), M.to_dense().inverse() @ v)


def test_gradients_reach_the_original_tensors_and_nothing_dense_is_built(device):
    U, d, v = randn((200_000, 3), (), (200_000, 2), device=device, dtype=torch.float64, grad=True)
    M = LowRankMatrix(U, U.T, diagonal=d.exp())
    operator = M.to_linear_operator()
    ours = (
        (operator @ v).sum()
        + operator.solve(v).sum()
        + operator.diagonal().sum()
        + operator.logdet()
    )
    expected = (M @ v).sum() + M.solve(v).sum() + M.diagonal().sum() + M.logdet()
    torch.testing.assert_close(
        *(torch.autograd.grad(y, (U, d, v), retain_graph=True) for y in (ours, expected))
    )
