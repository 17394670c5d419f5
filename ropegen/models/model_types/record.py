"""What a model type's code does, where its `config.json` does not say."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from ropegen.config.spec import Spec
from ropegen.models.keys.paths import Keys
from ropegen.models.layers import LayerRope
from ropegen.models.request import Request


class LayerRule(NamedTuple):
    """The key that says which layers rotate."""

    key: str
    # Given its value, a layer's number and the configuration.
    holds: Callable[[Any, int, Any], Any]


@dataclass(frozen=True)
class Diffusion:
    """The defaults of one of diffusers' classes, which are read without diffusers."""

    # With none, height and width take about a third each, and time the rest.
    axes_dims: tuple[int, ...]
    base: float = 10000.0
    # The length of the model's own tables, if it has any, and the key that sets it.
    max_len: int = 512
    max_len_key: str = ""


@dataclass(frozen=True)
class ModelType:
    # None if we have not read its code.
    layout: Literal["half", "interleaved"] | None = None
    # The key that sets the rotated width; with none, the whole head rotates.
    width_key: str | None = None
    default_share: float = 1
    # Whether a partial factor keeps the whole head's ladder, and stops its slow pairs.
    stops_slow_pairs: bool = False
    # The base, or its key, if the code reads no rope_parameters.
    fixed_base: float | str | None = None
    # Whether YaRN's mscale_all_dim also sets the softmax scale.
    scales_softmax: bool = False
    # How M-RoPE's position axes share the pairs. No variant can express "other".
    axes: Literal["chunked", "interleaved", "alternating", "other"] | None = None
    sections: tuple[int, ...] | None = None

    depth_key: str = "num_hidden_layers"
    rotates: LayerRule | None = None
    # The table in rope_parameters that a type of layer takes.
    table_of: Callable[[str], str] = lambda layer_type: layer_type

    # More keys and scalings that its library reads, each in its usual meaning.
    reads: tuple[str, ...] = ()
    # Those that transformers ignores, but the model's own code reads.
    own_keys: tuple[str, ...] = ()
    # Those that only mlx-lm reads. They count where no port is named.
    port_keys: tuple[str, ...] = ()
    # Position keys that leave the frequencies as they are.
    harmless_keys: tuple[str, ...] = ()

    # Steps from quirks.py: on the file's keys, on each layer as transformers has it,
    # and on a variant's table, in which None removes a key.
    file_keys: Callable[[Keys], Keys] = lambda keys: keys
    layer_changes: Callable[[LayerRope, Any, Keys], LayerRope] = lambda layer, *_: layer
    spec_changes: Callable[[Spec, LayerRope, Request], Keys] = lambda *_: {}

    has_rope: bool = True
    # Whether this record and the file are enough, where no installed library knows it.
    file_suffices: bool = False
    is_vision_tower: bool = False
    diffusion: Diffusion | None = None
    # Why no file can give its rotation as a variant.
    obstacle: str = ""
    note: str = ""

    def but(self, **changes: Any) -> "ModelType":
        """A copy with these changes. Lists of keys are given as words."""
        for name in changes.keys() & {
            "reads",
            "own_keys",
            "port_keys",
            "harmless_keys",
        }:
            changes[name] = tuple(changes[name].split())
        return replace(self, **changes)

    @property
    def rotates_slice(self) -> bool:
        """MLA splits a slice off each head, and rotates all of that."""
        return self.width_key == "qk_rope_head_dim"
