"""Holds a model's rotations to its file: each position key is followed or refused."""

from collections.abc import Callable
from dataclasses import replace
from itertools import repeat
from typing import Any

from ropegen.models.other_keys import account_for
from ropegen.models.request import WRITE_IT_YOURSELF, Request
from ropegen.models.rotation import Model, Rotation
from ropegen.models.scaling import SCALING_TABLE
from ropegen.models.specs import rotated_width
from ropegen.models.stated import Entry, Stated

LOCAL_LAYERS = "sliding_attention"


def follow_file(model: Model, stated: Stated, request: Request) -> Model:
    for entry in stated.others:
        account_for(entry, model, request)
    follower = _Follower(model, request)
    follower.scaling(stated.scaling)
    follower.widths(stated)
    follower.bases(stated)
    if layout := stated.layout:
        follower.follow(layout, lambda r: replace(r, layout=layout.value))
    follower.check_layer_tables(stated)
    return replace(model, rotations=follower.rotations)


class _Follower:
    def __init__(self, model: Model, request: Request) -> None:
        self.model = model
        self.request = request
        self.rotations = dict(model.rotations)

    def follow(
        self,
        entry: Entry,
        change: Callable[[Rotation], Rotation],
        layer_types: list[str] | None = None,
    ) -> None:
        """Make `change`, unless some type of layer already rotates that way.

        Where layer types differ in it, only `layer_types` can say which it is for.
        """
        before = {name: self.rotations[name] for name in layer_types or self.rotations}
        after = {name: change(rotation) for name, rotation in before.items()}
        if any(after[name] == before[name] for name in before):
            return
        replaced = [_differences(before[name], after[name]) for name in before]
        if any(values != replaced[0] for values in replaced):
            raise self._unplaced(entry)
        self.rotations |= after
        self.request.note_followed(entry.key, self.model.library)

    def _unplaced(self, entry: Entry) -> Exception:
        return self.request.refusal(
            f"{entry}, and ropegen cannot tell which layers that is for; move it into "
            f"a layer type's table in rope_parameters, or pass --ignore {entry.key}"
        )

    def scaling(self, stated: dict[str, Any]) -> None:
        table = {
            key: value
            for key, value in stated.items()
            if key not in ("rope_theta", "partial_rotary_factor")
            and (key, value) != ("rope_type", "default")
        }

        def has_it(rotation: Rotation) -> bool:
            """transformers may rename a scaling, but it keeps the factor."""
            parameters = rotation.parameters
            is_scaled = parameters.get("rope_type", "default") != "default"
            return (is_scaled or "rope_type" not in table) and (
                "factor" not in table or parameters.get("factor") == table["factor"]
            )

        found = {name: r for name, r in self.rotations.items() if has_it(r)}
        # Put back any key that the model's code dropped, to be accounted for later.
        for name, rotation in found.items():
            self.rotations[name] = replace(
                rotation, parameters=table | rotation.parameters
            )
        if not found:
            entry = Entry("rope_scaling", table)
            first, *others = self.rotations.values()
            # Models with several kinds of layer often scale only one.
            if any(other != first for other in others):
                raise self._unplaced(entry)
            self.follow(entry, lambda rotation: rotation.with_parameters(**table))

    def bases(self, stated: Stated) -> None:
        global_layers = None
        if local := stated.local_base:
            if LOCAL_LAYERS in self.rotations:
                self.follow(local, _with_base(local), [LOCAL_LAYERS])
                global_layers = [n for n in self.rotations if n != LOCAL_LAYERS]
            elif local.path not in self.model.keys_read and all(
                _with_base(local)(rotation) != rotation
                for rotation in self.rotations.values()
            ):
                raise self._unplaced(local)
        if stated.base:
            self.follow(stated.base, _with_base(stated.base), global_layers)
        if stated.layer_bases:
            self._split_by_base(stated.layer_bases)

    def _split_by_base(self, bases: Entry) -> None:
        known = {r.parameters.get("rope_theta") for r in self.rotations.values()}
        if set(bases.value) - {0} == known:
            return
        if list(self.rotations) != [""]:
            raise self._unplaced(bases)
        layer_types = getattr(self.model.config, "layer_types", None) or repeat("")
        pairs = zip(layer_types, bases.value, strict=False)
        used = sorted({(name, base) for name, base in pairs if base})
        names_suffice = len(dict(used)) == len(used)
        common = self.rotations.pop("")
        for name, base in used:
            name = name if names_suffice else f"theta_{base:.0f}"
            self.rotations[name] = common.with_parameters(rope_theta=base)
        if not self.model.family.reads_layer_rope_theta:
            self.request.note_followed(bases.key, self.model.library)

    def widths(self, stated: Stated) -> None:
        fraction, columns = stated.rotated_fraction, stated.rotated_columns
        mla = stated.rotated_slice
        if self.model.family.width_key == "qk_rope_head_dim":
            return self._note_unused([fraction, columns])
        if mla and all(r.head_dim != mla.value for r in self.rotations.values()):
            raise self.request.refusal(
                f"{mla}, but this model type rotates no slice of that width; pass "
                f"--head-dim, --model-type deepseek_v3 or --ignore {mla.key}"
            )
        if mla and self.model.config is None:
            return self._note_unused([fraction, columns])

        def with_fraction(rotation: Rotation) -> Rotation:
            assert fraction
            changed = rotation.with_parameters(partial_rotary_factor=fraction.value)
            if rotation.parameters.get("rope_type") == "proportional":
                return changed
            return self._if_resized(rotation, replace(changed, rotary_dim=None))

        def with_columns(rotation: Rotation) -> Rotation:
            assert columns
            changed = replace(rotation, rotary_dim=columns.value)
            return self._if_resized(rotation, changed)

        if fraction and not fraction.value:
            raise self.request.refusal(f"{fraction}, so this model has no RoPE")
        if fraction:
            self.follow(fraction, with_fraction)
        if columns:
            by_fraction = dict(self.rotations)
            self.follow(columns, with_columns)
            if fraction and self.rotations != by_fraction:
                raise self.request.refusal(
                    f"{fraction}, but {columns}; remove the wrong one, "
                    "or pass --rotary-dim"
                )

    def _if_resized(self, rotation: Rotation, changed: Rotation) -> Rotation:
        widths = {rotated_width(r, self.request) for r in (rotation, changed)}
        return changed if len(widths) > 1 else rotation

    def _note_unused(self, entries: list[Entry | None]) -> None:
        """MLA's weights fix the width of the rotated slice."""
        slices = {rotation.head_dim for rotation in self.rotations.values()}
        whole_head = getattr(self.model.config, "head_dim", None) or 0
        for entry in filter(None, entries):
            agrees = entry.value in (1, *slices) or entry.value * whole_head in slices
            if not agrees:
                self.request.note(
                    f"qk_rope_head_dim sets the rotated width, so {entry.path} is unused"
                )

    def check_layer_tables(self, stated: Stated) -> None:
        """A flat key or table can make transformers drop a layer type's own."""
        for table in stated.layer_tables:
            rotation = self.rotations.get(table.key)
            if rotation is None:
                raise self.request.refusal(
                    f"{table.path}: this table matches no layer_types, or a flat "
                    f"{SCALING_TABLE} hides it; remove one, or {WRITE_IT_YOURSELF}"
                )
            for key, value in table.value.items():
                is_renamed = key in ("type", "rope_type") or value is None
                if not is_renamed and rotation.parameters.get(key, value) != value:
                    raise self.request.refusal(
                        f"{Entry(f'{table.path}.{key}', value)}, but a key outside that "
                        f"table makes it {rotation.parameters[key]!r}; remove one"
                    )
            self.rotations[table.key] = replace(
                rotation, parameters=table.value | rotation.parameters
            )


def _with_base(entry: Entry) -> Callable[[Rotation], Rotation]:
    return lambda rotation: rotation.with_parameters(rope_theta=entry.value)


def _differences(before: Rotation, after: Rotation) -> dict[str, Any]:
    """The values in `before` that `after` replaces."""
    old, new = (vars(r) | r.parameters | {"parameters": None} for r in (before, after))
    return {key: old.get(key) for key in new if old.get(key) != new[key]}
