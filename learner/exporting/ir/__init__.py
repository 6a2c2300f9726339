"""The intermediate representation (IR) of a policy: a subset of Python that every code generator can translate.

| Construct | Supported forms |
|---|---|
| types | `int`, `float`, `bool`, `DoubleArray`, `BoolArray`, and `RealArray`, which has the program's precision |
| tables | constant arrays of doubles, with one or two dimensions |
| statements | `def`, `if`, `for` over a `range`, `return`, assignments, calls, and a string as a comment |
| variables | declared by an annotated assignment, for the rest of their block. `zeros(n)` allocates an array |
| arithmetic | `+ - *` of floats or of ints, `/` of floats, and the functions in `primitives` |
"""
