"""The `convgen` command. Exit status 0 is success, 1 a failed check, 2 bad input."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import convgen
from convgen.codegen.errors import SpecError
from convgen.codegen.planning.target import NAMED_TARGETS
from convgen.codegen.specs import values
from convgen.codegen.specs.ops import PASSES
from convgen.runtime.gpu.faults import DeviceLost
from convgen.tools.layers import Layers, is_a_model
from convgen.tools.report import Report, note


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(_with_passes_joined(sys.argv[1:] if argv is None else argv))
    try:
        report = _run(arguments)
        report.show(arguments.json)
    except (SpecError, DeviceLost) as error:
        note(f"convgen: {error}")
        return 2 if isinstance(error, SpecError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has seen enough, as with `| head`
        return 141
    return int(report.failed)


def _run(arguments: argparse.Namespace) -> Report:
    # Each tool is imported when it is needed: `build` and `explain` work without torch, and start at once.
    if arguments.command == "doctor":
        from convgen.tools.doctor import doctor

        return doctor()
    if arguments.command == "cache":
        from convgen.tools import cache

        if arguments.action in ("export", "import"):
            return (cache.export if arguments.action == "export" else cache.import_)(arguments.file)
        return cache.list_() if arguments.action == "list" else cache.clear()
    return _run_on_layers(arguments)


def _run_on_layers(arguments: argparse.Namespace) -> Report:
    command = arguments.command
    passes = _passes(arguments) if "passes" in arguments else list(PASSES)
    if getattr(arguments, "output", None) and is_a_model(arguments.spec):
        arguments.output = arguments.output.absolute()  # the user's code may change the working folder
    if command == "build" and arguments.target and not arguments.standalone:
        raise SpecError("--target needs --standalone. Any other built package serves every GPU.")
    if command == "spec" and arguments.output:
        from convgen.tools.spec import check_output

        check_output(arguments.output)
    layers = Layers(arguments.spec, arguments.only, arguments.fuse, runs_kernels=command in ("verify", "tune"))
    tf32 = getattr(arguments, "tf32", True) and layers.allows_tf32()
    match command:
        case "spec":
            from convgen.tools.spec import spec

            return spec(layers.specs, arguments.output, layers.flags())
        case "build":
            from convgen.tools.build import build

            targets = [
                NAMED_TARGETS[name] for name in dict.fromkeys(arguments.target or ["sm_90"] * arguments.standalone)
            ]
            return build(layers.specs, arguments.output, arguments.check, arguments.kernels_only, targets)
        case "explain":
            from convgen.tools.explain import explain

            details = layers.source is None or bool(arguments.only)
            return explain(
                layers.specs,
                NAMED_TARGETS[arguments.target],
                tf32,
                passes,
                details,
                layers.left if arguments.fuse else None,
            )
        case "compile":
            from convgen.tools.compile import compile_specs

            target = NAMED_TARGETS[arguments.target]
            return compile_specs(layers.specs, target, arguments.output, passes, tf32, arguments.require_tuned)
        case "verify":
            from convgen.tools.verify import verify

            return verify(layers.specs)
        case "bench":
            return _bench(layers, arguments)
        case _:
            import torch

            from convgen.tools.tune import tune

            # Before the model runs: cuDNN keeps its first choice for a shape, with whatever setting that was made.
            torch.backends.cudnn.benchmark |= arguments.cudnn_benchmark
            return tune(layers.specs, passes, tf32)


def _bench(layers: Layers, arguments: argparse.Namespace) -> Report:
    from convgen.tools import bench, stopwatch, whole_step

    source = layers.source
    if arguments.steps_only and source is None:
        raise SpecError("--steps-only needs a model, as a spec file has no step. Give FILE.py:FUNCTION.")
    whole = partial(whole_step.measure, source, fuse=arguments.fuse, compiled=arguments.compiled) if source else None
    watch = stopwatch.Stopwatch()
    with bench.at_their_best():  # while the layers are found, too: cuDNN keeps its first choice for a shape
        return bench.bench(layers.specs, arguments.output, arguments.inductor, watch, whole, not arguments.steps_only)


def _with_passes_joined(argv: Sequence[str]) -> list[str]:
    """`--passes` takes any number of words, so it would swallow a spec file or a model that follows them."""
    words = list(argv)
    if "--passes" in words:
        start = words.index("--passes")
        names = list(takewhile(_may_be_a_pass, words[start + 1 :]))
        words[start : start + 1 + len(names)] = [f"--passes={','.join(names)}" if names else "--passes"]
    return words


def _may_be_a_pass(word: str) -> bool:
    return not (word.startswith("-") or word.endswith(".toml") or is_a_model(word))


def _passes(arguments: argparse.Namespace) -> list[str]:
    given = {values.word("--passes", name, (*PASSES, "all")) for text in arguments.passes for name in text.split(",")}
    return [name for name in PASSES if name in given or "all" in given]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="convgen", description="Compiles convolution specs into Triton kernels.")
    parser.add_argument("--version", action="version", version=f"convgen {convgen.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def subcommand(among: Any, name: str, summary: str) -> argparse.ArgumentParser:
        sub: argparse.ArgumentParser = among.add_parser(name, help=summary, description=summary)
        sub.add_argument("--json", action="store_true", help="print the report as JSON")
        return sub

    def command(name: str, summary: str, *, passes: bool = False) -> argparse.ArgumentParser:
        sub = subcommand(commands, name, summary)
        sub.add_argument(
            "spec",
            metavar="SPEC_OR_MODEL",
            help="a spec file, or FILE.py:FUNCTION or package.module:FUNCTION, which returns (model, inputs)",
        )
        sub.add_argument(
            "--only", action="append", default=[], metavar="NAME", help="an op, a module or a pattern; may be repeated"
        )
        sub.add_argument("--fuse", action="store_true", help="take a model's layers as convgen.fusing leaves them")
        if passes:
            sub.add_argument(
                "--passes", nargs="+", default=["all"], metavar="PASS", help=f"of {', '.join(PASSES)} (default: all)"
            )
            sub.add_argument("--no-tf32", dest="tf32", action="store_false", help="for programs that turn TF32 off")
        return sub

    spec = command("spec", "write a model's layers as a spec file")
    spec.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: standard output")

    build = command("build", "write an importable package of ops and their kernels")
    build.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    build.add_argument("--check", action="store_true", help="write nothing, and fail if DIR is out of date")
    kind = build.add_mutually_exclusive_group()
    kind.add_argument("--kernels-only", action="store_true", help="leave out the ops, so that DIR imports only triton")
    kind.add_argument("--standalone", action="store_true", help="write ops that import only torch and triton")
    build.add_argument(
        "--target",
        action="append",
        type=str.lower,
        choices=list(NAMED_TARGETS),
        help="a GPU for --standalone; may be repeated (default: sm_90, an H100)",
    )

    explain = command("explain", "rank the layers by modelled time, and show their work and schedules", passes=True)
    compiler = command("compile", "compile for a GPU, with or without one, and fill Triton's cache", passes=True)
    compiler.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="where to write the binaries and report.json"
    )
    compiler.add_argument(
        "--require-tuned", action="store_true", help="fail if a pass has no tuned choice for the target"
    )
    for sub in (explain, compiler):
        sub.add_argument(
            "--target", type=str.lower, choices=list(NAMED_TARGETS), default="sm_90", help="default: sm_90, an H100"
        )

    command("verify", "check the generated kernels against a float64 reference")
    tune = command("tune", "time each shape's candidates and cache the winners", passes=True)
    tune.add_argument("--cudnn-benchmark", action="store_true", help="for programs that set cudnn.benchmark")
    bench = command("bench", "time each layer beside cuDNN and Inductor, and then a model's whole step")
    bench.add_argument("-o", "--output", type=Path, metavar="DIR", help="where to write bench.json and bench.png")
    bench.add_argument(
        "--no-inductor",
        dest="inductor",
        action="store_false",
        help="skip Inductor's own convolution for each layer: its autotuning takes minutes",
    )
    bench.add_argument(
        "--no-compile", dest="compiled", action="store_false", help="time the whole step in eager mode only"
    )
    bench.add_argument("--steps-only", action="store_true", help="tune the layers, and time only the whole step")
    summary = "list, clear, export or import the tuner's choices"
    actions = commands.add_parser("cache", help=summary, description=summary).add_subparsers(
        dest="action", required=True, metavar="ACTION"
    )
    subcommand(actions, "list", "show each winner, its time and its margin over PyTorch")
    subcommand(actions, "clear", "remove what convgen wrote there")
    export = subcommand(actions, "export", "write all choices into one file")
    import_ = subcommand(actions, "import", "add the choices of such a file, all or none")
    for sub in (export, import_):
        sub.add_argument("file", type=Path, metavar="FILE")
    subcommand(commands, "doctor", "show versions, the device, and what works here")
    return parser
