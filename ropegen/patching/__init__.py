"""Puts variants into a loaded model. Named so that it cannot hide `ropegen.patch`.

An attention method such as this one:

    q = self.q_norm(q).transpose(0, 2, 1, 3)
    k = self.k_norm(k).transpose(0, 2, 1, 3)
    q = apply_rope(q, cos, sin)
    k = apply_rope(k, cos, sin)

is rewritten, on its own class, to:

    q, _q_norm = _defer_norm(self, "q_norm", q)
    q = q.transpose(0, 2, 1, 3)
    k, _k_norm = _defer_norm(self, "k_norm", k)
    k = k.transpose(0, 2, 1, 3)
    q, k = _together(
        _hold(self, "apply_rope", apply_rope, {0: _q_norm}, q, cos, sin),
        _hold(self, "apply_rope", apply_rope, {0: _k_norm}, k, cos, sin),
    )

The rewriting claims nothing about what `q_norm` or `apply_rope` compute. Each call decides
that. `_defer_norm` lets a layer wait only if it is an RMSNorm. `_hold` lets a call wait
only if it has been shown to be a pure rotation for arguments like these. `_together` then
makes one launch of all four. In every other case, and in every instance that was not
patched, they call the model's own code, in its own order.

Two kinds of code can be shown to rotate:

1. A call of `mx.fast.rope` whose arguments are fixed (`reading/fast_rope.py`).
2. A helper that mixes each column with one partner, by tables (`reading/helpers.py`).

Imports run one way: `patch`, `planning`, `rewriting/`, `calls`, `notes`, `reading/`.
"""
