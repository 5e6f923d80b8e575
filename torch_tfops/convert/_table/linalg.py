"""Matrix products, decompositions and Fourier transforms."""

import math
from typing import Any

from torch import Tensor

from torch_tfops.convert._recording import functional, helper, tfops, torch
from torch_tfops.convert._table.registry import Numbers, binary, op, unary

binary(Tensor, Cross=torch.linalg.cross)
unary(Cholesky=torch.linalg.cholesky, MatrixDeterminant=torch.linalg.det)
unary(FFT=torch.fft.fft, FFT2D=torch.fft.fft2, IFFT=torch.fft.ifft, IFFT2D=torch.fft.ifft2)


@op("MatMul")
def matmul(a: Tensor, b: Tensor, *, transpose_a: bool, transpose_b: bool) -> Tensor:
    return (a.T if transpose_a else a) @ (b.T if transpose_b else b)


@op("_Product")
def product(x: Tensor, kernel: Tensor, bias: Tensor | None = None, *, axes: int = 1) -> Tensor:
    sizes = list(kernel.shape[axes:]) if isinstance(kernel.ndim, int) else []
    if axes > 1:
        x, kernel = x.flatten(-axes), kernel.flatten(0, axes - 1)
    if len(sizes) > 1:
        kernel, bias = kernel.flatten(1), None if bias is None else bias.flatten()
    out = x @ kernel if bias is None else functional.linear(x, kernel.T, bias)
    return out.unflatten(-1, sizes) if len(sizes) > 1 else out


@op("_AddProduct")
@helper
def add_product(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`addmm` would not broadcast a single row of `a`."""
    return torch.addmm(x, a, b) if x.shape[0] == a.shape[0] else x + a @ b


@op("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(x: Tensor, y: Tensor, *, adj_x: bool, adj_y: bool, Tout: Any = None) -> Tensor:
    x, y = (x, y) if Tout is None else (x.to(Tout), y.to(Tout))
    return (x.mH if adj_x else x) @ (y.mH if adj_y else y)


@op("Einsum")
def einsum(inputs: list[Tensor], *, equation: str) -> Tensor:
    result = equation.partition("->")[2].replace(".", "")
    if len(set(result)) < len(result):
        raise NotImplementedError(f"the attribute equation={equation!r}")
    return torch.einsum(equation, *inputs)


@op("MatrixBandPart")
@helper
def band_part(input: Tensor, num_lower: int, num_upper: int) -> Tensor:
    """A negative count keeps the whole triangle."""
    if tfops.export.is_dynamic(num_lower) or tfops.export.is_dynamic(num_upper):
        rows, columns = (torch.arange(n, device=input.device) for n in input.shape[-2:])
        below = rows.unsqueeze(1) - columns
        lower, upper = below.new_full((), num_lower), below.new_full((), num_upper)
        is_outside = ((below > lower) & (lower >= 0)) | ((-below > upper) & (upper >= 0))
        return input.masked_fill(is_outside, 0)
    input = input if num_lower < 0 else input.triu(-num_lower)
    return input if num_upper < 0 else input.tril(num_upper)


def _one_diagonal(k: Numbers) -> int:
    if not isinstance(k, list):
        return k
    if k[0] != k[-1]:
        raise NotImplementedError("a band of several diagonals")
    return k[0]


@op("Diag")
@helper
def tensor_diag(diagonal: Tensor) -> Tensor:
    return diagonal.flatten().diag_embed().view(*diagonal.shape, *diagonal.shape)


@op("DiagPart")
@helper
def tensor_diag_part(input: Tensor) -> Tensor:
    shape = input.shape[: input.ndim // 2]
    return diagonal_of(input.reshape(math.prod(shape), math.prod(shape)), 0).reshape(shape)


@op("MatrixDiag")
def matrix_diag(diagonal: Tensor) -> Tensor:
    return diagonal.diag_embed()


@op("MatrixDiagV2", "MatrixDiagV3")
def matrix_diag_v2(
    diagonal: Tensor, k: Numbers, rows: int, columns: int, padding: Tensor, *, align: str = ""
) -> Tensor:
    if rows != -1 or columns != -1:
        raise NotImplementedError("num_rows or num_cols")
    offset = _one_diagonal(k)
    is_on = torch.ones_like(diagonal, dtype=torch.bool).diag_embed(offset)
    return torch.where(is_on, diagonal.diag_embed(offset), padding.detach())


@op("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def matrix_diag_part(
    input: Tensor, k: Numbers = 0, padding: Any = None, *, align: str = ""
) -> Tensor:
    return diagonal_of(input, _one_diagonal(k))


@helper
def diagonal_of(x: Tensor, offset: int) -> Tensor:
    if not torch.compiler.is_exporting():
        return x.diagonal(offset, -2, -1)
    # ONNX export would multiply by a mask, which spreads an infinity or NaN along its row.
    (height, width), top, left = x.shape[-2:], max(-offset, 0), max(offset, 0)
    steps = torch.arange(max(min(height - top, width - left), 0), device=x.device)
    return x.flatten(-2).index_select(-1, (steps + top) * width + steps + left)


@op("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def matrix_set_diag(input: Tensor, diagonal: Tensor, k: Numbers = 0, *, align: str = "") -> Tensor:
    return input.diagonal_scatter(diagonal, _one_diagonal(k), -2, -1)


@op("MatrixInverse")
def matrix_inverse(input: Tensor, *, adjoint: bool) -> Tensor:
    return torch.linalg.inv(input.mH if adjoint else input)


@op("MatrixSolve")
def matrix_solve(matrix: Tensor, rhs: Tensor, *, adjoint: bool) -> Tensor:
    return torch.linalg.solve(matrix.mH if adjoint else matrix, rhs)


@op("MatrixTriangularSolve")
def triangular_solve(matrix: Tensor, rhs: Tensor, *, lower: bool, adjoint: bool) -> Tensor:
    return torch.linalg.solve_triangular(
        matrix.mH if adjoint else matrix, rhs, upper=lower == adjoint
    )


@op("LogMatrixDeterminant")
def log_determinant(input: Tensor) -> Any:
    sign, logarithm = torch.linalg.slogdet(input)
    return sign, logarithm.to(input.dtype)


@op("RFFT", "RFFT2D", "RFFT3D")
def real_fft(input: Tensor, fft_length: list[int], *, Tcomplex: torch.dtype) -> Tensor:
    return torch.fft.rfftn(input, fft_length)


@op("IRFFT", "IRFFT2D", "IRFFT3D")
def inverse_real_fft(input: Tensor, fft_length: list[int], *, Treal: torch.dtype) -> Tensor:
    return torch.fft.irfftn(input, fft_length)
