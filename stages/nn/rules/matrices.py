"""Rules for a sparse matrix that has an entry for each edge. Its product is a sum of messages."""

from dataclasses import dataclass, replace

from outcrop.stages.nn.core.refusal import refusal
from outcrop.stages.nn.rules.edges import collect, sides_of
from outcrop.stages.nn.rules.operation import Operation, Rule
from outcrop.stages.nn.rules.shapes import filled
from outcrop.stages.nn.tracing.applied import reshaped
from outcrop.stages.nn.tracing.edge_values import gathered
from outcrop.stages.nn.tracing.locality import call, each, rearranged
from outcrop.stages.nn.tracing.value import Pieces, Side, Value

MAKERS = "sparse_coo_tensor", "_sparse_coo_tensor_unsafe"


@dataclass(frozen=True, eq=False, repr=False)
class Entries(Value):
    """Its input has their values. It is never computed."""

    row: Side
    column: Side


def _matrix(op: Operation) -> Pieces:
    rows, columns = (sides_of(each("select", op["indices"], 0, at).map(rearranged)) for at in range(2))
    if not (rows and columns and op["values"].domains == op["indices"].domains and len(op.shapes[0]) == 2):
        raise refusal("makes a sparse tensor whose entries are not the graph's edges")
    return Pieces(
        Entries((value,), value.form, *ends) for value, *ends in zip(op["values"], rows, columns, strict=True)
    )


def _product(op: Operation) -> Pieces:
    matrix, x, *others = op.template.arguments
    if others not in ([], ["sum"]) or not isinstance(matrix[0], Entries) or not x.form.is_matrix:
        raise refusal("multiplies a sparse matrix in another way than by the nodes' rows", "Write it as `matrix @ x`.")
    messages = [
        call("mul", reshaped(part.inputs[0], (1, 1)), gathered(x[0], part.domain, part.column)) for part in matrix
    ]
    return Pieces.of(
        collect(
            filled(x.form.on(matrix[0].domain.nodes(matrix[0].row)), 0), messages, [part.row for part in matrix], "sum"
        )
    )


def _refuse(op: Operation) -> Pieces:
    raise refusal(f"calls `{op.name}` on a sparse matrix", "Compute on its values first, or give layers `edge_index`.")


_RULES: dict[str, Rule] = {
    **dict.fromkeys(MAKERS, _matrix),
    **dict.fromkeys(("mm", "matmul", "_sparse_mm"), _product),
    **dict.fromkeys(("coalesce", "_coalesce", "clone", "to", "to_sparse", "to_sparse_csr"), lambda op: op.first),
    "t": lambda op: op.first.map(lambda part: replace(part, row=part.column, column=part.row)),
}


def rule_for(name: str, tensors: list[Pieces]) -> Rule | None:
    """Return the rule for an operation that makes or takes such a matrix."""
    return (
        _RULES.get(name, _refuse) if name in MAKERS or any(isinstance(each[0], Entries) for each in tensors) else None
    )
