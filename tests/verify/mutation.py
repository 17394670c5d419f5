"""Changes generated text mechanically, and looks for a wrong result that `verify` passes.

    PYTHONPATH=tests python tests/verify/mutation.py [PATTERN]

Each mutant that `verify` passes meets calls that it has not seen, fused and replayed as
well. The exit status is 1 if any of those results is wrong. PATTERN chooses mutants
by their descriptions.
"""

import ast
import collections
import contextlib
import copy
import multiprocessing
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

from support import YARN, render, running
from unseen_calls import unseen_calls

from ropegen.config.spec import Spec
from ropegen.emit.loader import scratch_package
from ropegen.emit.plan import shared_modules
from ropegen.verify.compare import References
from ropegen.verify.host.emulator import Host
from ropegen.verify.variant import verify_variant

SECONDS_TO_VERIFY = 40
# Between them, these take every branch of the templates.
SPECS = {
    "whole": {"head_dim": 32, "max_len": 5000, "scaling": YARN},
    "woven": {
        "head_dim": 24,
        "rotary_dim": 16,
        "max_len": 100_000,
        "layout": "interleaved",
        "inv_freq": [300.0, 1.0, 0.5, -0.1, 0.03, 0.01, 1e-3, 1e-4],
        "sections": [4, 2, 2],
        "sections_interleaved": True,
    },
    "wide": {
        "head_dim": 280,
        "rotary_dim": 140,
        "max_len": 64,
        "axes_dims": [20, 60, 60],
    },
}
SHARED = shared_modules(["metal", "cpu"])

OPERATORS = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mod,
    ast.Mod: ast.FloorDiv,
    ast.LShift: ast.RShift,
    ast.RShift: ast.LShift,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
}
KERNEL_EDITS = [
    (r" \+(=?) ", r" -\1 "),
    (r" -(=?) ", r" +\1 "),
    (r" \*(=?) ", r" +\1 "),
    (r" / ", " * "),
    (r" % ", " / "),
    (r" < ", " <= "),
    (r" >= ", " > "),
    (r" == ", " != "),
    (r" != ", " == "),
    (r" && ", " || "),
    (r" \|\| ", " && "),
    (r"!(?=\w)", ""),
    (r" \* [\w.]+(\[\w+\])?(?![\w(<\[.])", ""),
    (r"(?<![\w.])\d+(?![\de])", lambda number: str(int(number[0]) + 1)),
    (r"\bq_(?=\w+[ \];,)])", "k_"),
    (r"\bsine_strides(?=\[)", "cosine_strides"),
    (r"\bsecond(?=\()", "first"),
    (r"\[b\]", "[a]"),
    (r"\[a\]", "[b]"),
    (r"\bsine\b", "cosine"),
]


def python_edits(node):
    """Functions that each change `node`'s copy in one way."""
    match node:
        case ast.BinOp(op=op) | ast.BoolOp(op=op) | ast.AugAssign(op=op) if (
            type(op) in OPERATORS
        ):
            yield lambda n: setattr(n, "op", OPERATORS[type(op)]())
        case ast.Compare(ops=[op]) if type(op) in OPERATORS:
            yield lambda n: setattr(n, "ops", [OPERATORS[type(op)]()])
        case ast.UnaryOp(op=ast.USub()):
            yield lambda n: setattr(n, "op", ast.UAdd())
        case ast.Constant(value=bool(value)):
            yield lambda n: setattr(n, "value", not value)
        case ast.Constant(value=int(value) | float(value)):
            yield lambda n: setattr(n, "value", value + 1)
        case ast.If() | ast.IfExp():
            yield lambda n: setattr(n, "test", ast.Constant(True))
            yield lambda n: setattr(n, "test", ast.Constant(False))
        case ast.Call(args=[_, _, *_]):
            yield lambda n: n.args.insert(0, n.args.pop(1))


def python_mutants(text):
    tree = ast.parse(text)
    # Neither a message nor a type changes a result.
    inert = [n for n in ast.walk(tree) if isinstance(n, ast.Raise)]
    inert += [
        getattr(n, key, None)
        for n in ast.walk(tree)
        for key in ("annotation", "returns")
    ]
    skipped = {id(part) for node in inert if node for part in ast.walk(node)}
    for index, node in enumerate(ast.walk(tree)):
        for edit in python_edits(node) if id(node) not in skipped else ():
            mutant = copy.deepcopy(tree)
            edit(twin := list(ast.walk(mutant))[index])
            yield f"{node.lineno}: {ast.unparse(twin).splitlines()[0]}", ast.unparse(
                mutant
            )


def kernel_mutants(text, skipped_lines):
    lines = text.splitlines()
    for number, line in enumerate(lines):
        code = line.split("//")[0]
        if code.startswith("#") or code.strip() in skipped_lines:
            continue
        for pattern, new in KERNEL_EDITS:
            for match in re.finditer(pattern, code):
                part = new(match) if callable(new) else match.expand(new)
                mutant = code[: match.start()] + part + code[match.end() :]
                changed = [*lines[:number], mutant, *lines[number + 1 :]]
                yield f"{number + 1}: {mutant.strip()}", "\n".join(changed)


def mutants(folders):
    """Each mutant's file, description and text, and the variants that run it."""
    seen = set()
    for name, files in folders.items():
        for label, text in python_mutants(files[f"{name}.py"]):
            yield f"{name}.py", label, text, [name]
        # A line that is in several kernels is changed in the first.
        for file in (f"{name}.metal", f"{name}.cu"):
            for label, text in kernel_mutants(files[file], seen):
                yield file, label, text, [name]
            seen |= {line.split("//")[0].strip() for line in files[file].splitlines()}
    for file in (f"{module}.py" for module in SHARED):
        for label, text in python_mutants(folders["whole"][file]):
            yield file, label, text, list(SPECS)


def runs_of(file, names):
    """Each variant and backend to try, the quickest first."""
    suffix = file.split(".")[1]
    if suffix != "py" or file == "_kernel.py":
        return [(name, "cuda" if suffix == "cu" else "metal") for name in names]
    runs = [(name, "cpu") for name in names]
    if file.startswith("_cpu"):
        return runs
    return [
        *runs,
        *((names[0], b) for b in ["metal", "cuda"][: 1 if file[0] == "_" else 2]),
    ]


def meet_new_calls(files, name, backend):
    """Raises unless every result is right."""
    spec = Spec(**SPECS[name])
    references = References(spec)
    calls = list(unseen_calls(spec, seed=name, has_large=backend == "cpu"))
    with contextlib.ExitStack() as stack:
        variant = stack.enter_context(scratch_package(files))(name)
        stack.enter_context(running(backend, is_fused=True))
        if backend != "cpu":
            with stack.enter_context(Host(backend)).collecting():
                for case in calls:
                    case.run(variant, backend)
        for case in calls:
            for chosen in ["mlx", "cpu", "cpu"] if backend == "cpu" else [backend]:
                references.check(case, case.run(variant, chosen))


def judge(folders, file, text, names, stages_passed):
    """In a process of its own, since a mutant may crash or hang."""
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    runs = [({**folders[n], file: text}, n, b) for n, b in runs_of(file, names)]
    # Of this process's own time, so that a busy machine catches nothing.
    signal.setitimer(signal.ITIMER_PROF, SECONDS_TO_VERIFY)
    for files, name, backend in runs:
        verify_variant(files, name, [backend], Spec(**SPECS[name]))
    stages_passed.value = 1
    signal.setitimer(signal.ITIMER_PROF, 0)
    for run in runs:
        meet_new_calls(*run)
    stages_passed.value = 2


def outcome_of(context, *mutant):
    stages_passed = context.Value("i", 0)
    process = context.Process(target=judge, args=(*mutant, stages_passed))
    process.start()
    process.join()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # A kernel that still runs.
    return ["caught", "MISSED", "harmless"][stages_passed.value]


def main(pattern):
    folders = {name: render({name: keys}) for name, keys in SPECS.items()}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support", "ropegen.verify.variant"])
    unchanged = ("_rotation.py", folders["whole"]["_rotation.py"], list(SPECS))
    assert outcome_of(context, folders, *unchanged) == "harmless"

    def try_one(mutant):
        file, label, text, names = mutant
        outcome = outcome_of(context, folders, file, text, names)
        print(f"{outcome} {file}:{label}", flush=True)
        return outcome

    chosen = (m for m in mutants(folders) if re.search(pattern, f"{m[0]}:{m[1]}"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        counts = collections.Counter(pool.map(try_one, chosen))
    print(dict(counts))
    return bool(counts["MISSED"])


if __name__ == "__main__":
    sys.exit(main("".join(sys.argv[1:])))
