"""Times a whole mlx-lm model, stock beside patched, and says whether to keep the patch."""

import copy
import dataclasses
import json
import math
import shlex
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from ropegen.bench.report import device_name
from ropegen.errors import InputError, VerificationError
from ropegen.patching.patch import patch
from ropegen.verify.host.dispatch import launches

# Prose, since on random tokens a model magnifies rounding as it never does in use.
TEXT = (
    "The ferry left at dawn, and by noon the islands had sunk behind it. Nobody on deck "
    "could say how far the next harbour was, so the cook began to count the tins. "
)
# Prompt and decoded tokens. On a CPU, even a small model manages only tens a second.
DEFAULT_TOKENS = {"gpu": (512, 64), "cpu": (8, 4)}
# Logits are compared for this many of the prompt's last tokens, and as many decoded.
COMPARED_TOKENS = 8
CONFIDENCE = 0.95


@dataclass(frozen=True)
class Speed:
    """Median tokens a second, and the rounds' median speed-up with its interval."""

    stock: float
    patched: float
    speedup: float
    low: float
    high: float

    @classmethod
    def of(cls, stock: Sequence[float], patched: Sequence[float]) -> "Speed":
        """Each round is its own pair, so that a drift in the machine's speed cancels."""
        ratios = sorted(new / old for old, new in zip(stock, patched, strict=True))
        # The sign test: the true median is past the k-th ratio as rarely as n coins
        # give at most k heads.
        n, k = len(ratios), 0
        while 2 * sum(math.comb(n, i) for i in range(k + 2)) / 2**n <= 1 - CONFIDENCE:
            k += 1
        medians = map(statistics.median, (stock, patched, ratios))
        return cls(*medians, ratios[k], ratios[-1 - k])  # type: ignore[call-arg]


@dataclass(frozen=True)
class Comparison:
    patch: str
    device: str
    dtype: str
    prompt_tokens: int
    decode_tokens: int
    rounds: int
    speeds: dict[str, Speed]
    # Stock's, then the patched model's.
    launches_a_layer: tuple[float, float]
    # Both as shares of the largest logit.
    logit_change: float
    logit_limit: float

    @property
    def is_same(self) -> bool:
        return self.logit_change <= self.logit_limit

    @property
    def verdict(self) -> str:
        if not self.is_same:
            return "Do not keep the patch: the logits change by more than rounding."
        faster = [phase for phase, speed in self.speeds.items() if speed.low > 1]
        slower = [phase for phase, speed in self.speeds.items() if speed.high < 1]
        changes = " and ".join(
            f"{phase} is {abs(self.speeds[phase].speedup - 1):.1%} {word}"
            for word, phases in [("faster", faster), ("slower", slower)]
            for phase in phases
        )
        if faster and slower:
            return f"It depends on your workload: {changes}."
        if changes:
            return f"{'Keep' if faster else 'Do not keep'} the patch: {changes}."
        return (
            "No change in speed stands out from the noise. More --rounds would narrow "
            "the intervals."
        )


def run(name: str, json_path: Path | None, **sizes: Any) -> None:
    is_stock_wrong = audit_finds_fault(name)
    advice = f"`ropegen audit {shlex.quote(name)}` says how, and what mends it"
    try:
        stock = load(name)
    except InputError:
        if is_stock_wrong:
            raise InputError(
                f"{name}: mlx-lm misreads its position keys; {advice}"
            ) from None
        raise
    result = compare(*stock, **sizes)
    if is_stock_wrong:
        print(
            "The stock model does not rotate as its checkpoint says, and the patched copy "
            f"keeps that rotation. {advice}.\n"
        )
    print_comparison(result)
    if json_path:
        figures = {
            "model": name,
            **dataclasses.asdict(result),
            "verdict": result.verdict,
            "stock_rotates_wrongly": is_stock_wrong,
        }
        try:
            json_path.write_text(json.dumps(figures, indent=1))
        except OSError as error:
            raise InputError(
                f"{json_path}: {error.strerror}; choose another file"
            ) from None
    if not result.is_same:
        raise VerificationError("the patched model's logits are not the stock model's")


def audit_finds_fault(name: str) -> bool:
    try:
        from ropegen.audit.verdicts import Audit
        from ropegen.models.flags import Flags

        return Audit.of(name, Flags(library="mlx_lm")).status == 1
    except (ImportError, InputError):  # Loading it says what is missing.
        return False


def load(name: str) -> tuple[Any, list[int]]:
    """A model, and the tokens of `TEXT`."""
    try:
        import mlx_lm
    except ImportError:
        raise InputError("--model needs mlx-lm; run `pip install mlx-lm`") from None
    try:
        model, tokenizer, *_ = mlx_lm.load(name)
    except Exception as error:  # noqa: BLE001 - someone else's code.
        raise InputError(
            f"{name}: mlx-lm cannot load it; give a model's folder or Hugging Face id: {error}"
        ) from None
    return model, tokenizer.encode(TEXT)


def compare(
    stock: Any,
    text: list[int],
    rounds: int = 20,
    prompt_tokens: int | None = None,
    decode_tokens: int | None = None,
) -> Comparison:
    defaults = DEFAULT_TOKENS[mx.default_device().type.name]
    prefilled, decoded = prompt_tokens or defaults[0], decode_tokens or defaults[1]
    length = prefilled + decoded
    tokens = mx.array((text * math.ceil(length / len(text)))[:length])

    patched = copy.deepcopy(stock)  # The copy shares the weights' memory.
    report = patch(patched)
    if not (report.fused or report.swapped):
        raise VerificationError(f"nothing to compare; {report.summary()}")
    models = (stock, patched)

    before, after = (_logits(model, tokens, prefilled) for model in models)
    change = mx.abs(after.astype(mx.float32) - before).max() / mx.abs(before).max()
    rates: tuple[list[tuple[float, float]], ...] = ([], [])
    # One round more, in which both warm up. They take turns to go first.
    turns = track(
        range(rounds + 1), "Timing", console=Console(stderr=True), auto_refresh=False
    )
    for turn in turns:
        for side in (turn % 2, 1 - turn % 2):
            rates[side].append(_rates(models[side], tokens[: prefilled + 1], decoded))
    return Comparison(
        report.summary(),
        device_name(),
        str(before.dtype).removeprefix("mlx.core."),
        prefilled,
        decoded,
        rounds,
        {
            phase: Speed.of(*([rate[index] for rate in side[1:]] for side in rates))
            for index, phase in enumerate(["prefill", "decode"])
        },
        (_launches_a_layer(stock, tokens), _launches_a_layer(patched, tokens)),
        logit_change=float(change),
        logit_limit=_rounding_limit(stock),
    )


def _rates(model: Any, prompt: mx.array, decoded: int) -> tuple[float, float]:
    """Tokens a second in mlx-lm's own loop, which decodes the prompt's last token."""
    from mlx_lm.generate import generate_step, generation_stream, wired_limit

    reached: dict[int, float] = {}

    def note(done: int, total: int) -> None:
        reached[done] = time.perf_counter()

    with wired_limit(model):
        for _ in generate_step(
            prompt, model, max_tokens=decoded - 1, prompt_progress_callback=note
        ):
            pass
        mx.synchronize(generation_stream)  # The loop runs a step ahead.
        end = time.perf_counter()
    prefilled = len(prompt) - 1
    return (
        prefilled / (reached[prefilled] - reached[0]),
        decoded / (end - reached[prefilled]),
    )


def _prefilled_cache(model: Any, tokens: mx.array) -> list[Any]:
    from mlx_lm.models.cache import make_prompt_cache

    cache: list[Any] = make_prompt_cache(model)
    for start in range(0, len(tokens), 2048):
        model(tokens[None, start : start + 2048], cache=cache)
        mx.eval([layer.state for layer in cache])
    return cache


def _logits(model: Any, tokens: mx.array, prefilled: int) -> mx.array:
    """Both models are fed the same tokens, whatever each would have chosen."""
    start = max(0, prefilled - COMPARED_TOKENS)
    cache = _prefilled_cache(model, tokens[:start])
    steps = [tokens[start:prefilled], *tokens[prefilled:, None][:COMPARED_TOKENS]]
    return mx.concatenate([model(step[None], cache=cache) for step in steps], axis=1)


def _rounding_limit(model: Any) -> float:
    """Coarse in half precision, where each layer adds its own rounding."""
    weights: Any = tree_flatten(model.parameters())
    dtypes = {weight.dtype for _, weight in weights}
    steps = [mx.finfo(d).eps for d in dtypes if mx.issubdtype(d, mx.floating)]
    return max(1e-3, 16 * max(steps))


def _launches_a_layer(model: Any, tokens: mx.array) -> float:
    """In one decoding step."""
    cache = _prefilled_cache(model, tokens[:2])
    step = launches(lambda token: model(token, cache=cache), tokens[None, :1])
    return len(step) / len(model.layers)


def print_comparison(result: Comparison) -> None:
    headings = ("stock", "patched", "speed-up", f"{CONFIDENCE:.0%} interval")
    columns = (Column(heading, justify="right") for heading in headings)
    table = Table("", *columns, box=None, pad_edge=False)
    for phase, speed in result.speeds.items():
        table.add_row(
            f"{phase}, tokens a second",
            f"{speed.stock:.2f}",
            f"{speed.patched:.2f}",
            f"{speed.speedup:.3f}x",
            f"{speed.low:.3f} to {speed.high:.3f}",
        )
    table.add_row("launches a layer", *(f"{n:.1f}" for n in result.launches_a_layer))
    print(f"ropegen: {result.patch}")
    print(
        f"{result.device}, {result.dtype}. Medians of {result.rounds} rounds, each of "
        f"{result.prompt_tokens} prompt and {result.decode_tokens} decoded tokens.\n"
    )
    Console(width=300).print(table)
    print(
        f"\nLargest change in the logits: {result.logit_change:.1e} of the largest "
        f"(rounding explains up to {result.logit_limit:.1e}).\n{result.verdict}"
    )
