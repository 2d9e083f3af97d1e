"""Stays with the training under `--recover`, in a small process that needs only the standard library.

`launch` becomes the `supervisor` by exec, with an `order`. That starts the `training` under a `keeper`, copies its
`output` to autofit's own streams and passes `signals` on. `crashes` reads a lack of memory from the output, and `peers`
agrees with the other nodes on what to do. After a crash the supervisor becomes `autofit launch` again, where the
package `recovery` takes over.
"""
