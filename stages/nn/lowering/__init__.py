"""The one lowering: any model, as steps, becomes forward and backward ops of a program. It needs no torch."""
