"""Compiles and exports a loop as one node of a graph, whose derivative is a second loop.

Torch's own loop operators copy their state in every step and keep each copy for backward, so
filling an array would take quadratic time. We define a higher-order operator of our own instead.

A *step* is one run of the *body*. The *carry*, called `state` in the code, is the tensors that one
step hands to the next. A step also gets a *slice*, one row, of each sliced input, and the tensors
that the body *closes over*. It may emit *rows*, which the loop stacks. A *place* is a position
among the operands or the results. The *tape* is what backward needs of each step, saved as more
emitted rows. A *fake* is a tensor with a shape, strides and a dtype, but no data.

A loop passes through these stages:

dynamo      traces the user's body into a graph, with help from `effects`, `rows` and `growth`
operator    holds the operator's rules for autograd, functionalisation, fakes and tracing
derivative  replaces it by a forward and a backward loop, which `joint` and `backward` build

It ends in one of `running` (from Python), `for_inductor`, or `portable` (for lowered programs).
"""
