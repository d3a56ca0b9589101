"""The options of `fla-book train` and `fla-book generate`.

Each imports its work late, because `fla-book extract` has to start even when the extracted modules are broken.
"""

from pathlib import Path
from typing import Annotated, Any

import typer

from fla_book.tools.errors import memory_explained
from fla_book.tools.language import settings
from fla_book.tools.paths import path_to_read, path_to_write

INTERRUPTED, LARGEST_SEED = 130, 2**63 - 1


def by_machine(name: str, with_kernels: object, without_kernels: object) -> str:
    large, small = getattr(with_kernels, name), getattr(without_kernels, name)
    return f"{large}" if large == small else f"{large}, or {small} with no GPU for the kernels"


TUNING_DEFAULTS = {
    "steps": f"{settings.EPOCHS} epochs, and at least {settings.FEWEST_STEPS} steps",
    "lr": f"{settings.WEIGHTS_LR}, or {settings.STATE_LR} with --state-only",
    **dict.fromkeys(settings.MODEL_SIZES, "the checkpoint's"),
    **{
        name: by_machine(name, settings.TUNING_WITH_KERNELS, settings.TUNING_WITHOUT_KERNELS)
        for name in settings.Batches._fields
    },
}


def setting(name: str, meaning: str, **limits: Any) -> Any:
    default = by_machine(name, settings.WITH_KERNELS, settings.WITHOUT_KERNELS)
    when_tuning = f" With --from: {TUNING_DEFAULTS[name]}." if name in TUNING_DEFAULTS else ""
    return typer.Option(help=f"{meaning}. Default: {default}.{when_tuning}", **limits)


State = Annotated[
    Path | None,
    typer.Option(
        "--state",
        metavar="FILE",
        parser=path_to_read,
        help="Start each text from this tuned state: a file of time_state entries, or its run's folder.",
    ),
]
CHECKPOINTS = "A .pth or safetensors file, a model's folder from the Hugging Face hub, or a run's folder"


def train(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[TEXT_FILE]...",
            parser=path_to_read,
            help="UTF-8 text, read end to end. Default: the book's chapters. With --from, each file is a document, "
            'except that a .jsonl file has one on each line, as {"text": "..."}.',
        ),
    ] = None,
    out: Annotated[
        Path,
        typer.Option(metavar="DIR", parser=path_to_write, help="The run's folder. If it holds a run, that is resumed."),
    ] = Path("rwkv7-run"),
    checkpoint: Annotated[
        Path | None,
        typer.Option("--from", metavar="CHECKPOINT", parser=path_to_read, help=f"Fine-tune this. {CHECKPOINTS}."),
    ] = None,
    state: State = None,
    state_only: Annotated[
        bool, typer.Option("--state-only", help="With --from, train only the initial state, and write state.pth.")
    ] = False,
    steps: Annotated[
        int | None,
        setting("steps", "Steps in all. Raising it extends a run, whose learning rate then jumps back up", min=1),
    ] = None,
    width: Annotated[int | None, setting("width", "A token's features", min=1)] = None,
    layers: Annotated[int | None, setting("layers", "Blocks", min=1)] = None,
    head_size: Annotated[int | None, setting("head_size", "A head's features", min=1)] = None,
    batch: Annotated[int | None, setting("batch", "Windows in a step, over all processes", min=1, max=2**20)] = None,
    length: Annotated[int | None, setting("length", "Tokens in a window", min=1)] = None,
    lr: Annotated[float | None, setting("lr", "The peak learning rate")] = None,
    seed: Annotated[int | None, setting("seed", "For the weights and the batches", min=0, max=LARGEST_SEED)] = None,
    save_every: Annotated[
        int | None,
        typer.Option(
            min=1,
            help=f"Steps between held-out losses and checkpoints. Default: the run's own, or {settings.SAVE_EVERY}. "
            f"With --from: an epoch's, from {settings.FEWEST_BETWEEN_SAVES} to {settings.SAVE_EVERY}.",
        ),
    ] = None,
    kernels: Annotated[bool | None, typer.Option(help="Use the Triton kernels. Default: on a GPU that can.")] = None,
    checkpointing: Annotated[
        bool, typer.Option("--checkpointing", help="Save memory by running each block again in the backward pass.")
    ] = False,
    shard: Annotated[bool, typer.Option("--shard", help="Under torchrun, use FSDP2 in place of DDP.")] = False,
) -> None:
    """Train a byte-level RWKV-7 model, or fine-tune a checkpoint, and keep the best by held-out loss.

    After Ctrl-C or a kill, run the same command to resume.
    """
    from fla_book.tools.language import starting, trainer

    sizes = {"width": width, "layers": layers, "head_size": head_size, "batch": batch, "length": length}
    asked = {
        name: each for name, each in (sizes | {"steps": steps, "lr": lr, "seed": seed}).items() if each is not None
    }
    request = starting.Request(out, asked, checkpoint=checkpoint, state=state, state_only=state_only)
    means = trainer.Means(save_every=save_every, kernels=kernels, checkpointing=checkpointing, shard=shard)
    smaller = "--batch or --length" if checkpoint else "--batch, --length or --width"
    with memory_explained(f"lower {smaller}, with another --out if the run has begun, or add --checkpointing"):
        is_finished = trainer.train(files or [], request, means)
    if not is_finished:
        raise typer.Exit(INTERRUPTED)


def generate(
    checkpoint: Annotated[
        Path, typer.Argument(parser=path_to_read, help=f"{CHECKPOINTS}, for bytes or for RWKV's World vocabulary.")
    ],
    prompt: Annotated[
        list[str] | None,
        typer.Option(help="The text to go on from. Repeat it for several. Default: the start of a line."),
    ] = None,
    state: State = None,
    stop: Annotated[list[str] | None, typer.Option(help="End an answer just before this text. Repeatable.")] = None,
    stop_token: Annotated[
        list[int] | None, typer.Option(min=0, help="End an answer just before the token with this number. Repeatable.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=0, help="The most tokens to write.")] = 400,
    temperature: Annotated[float, typer.Option(min=0, help="Lower is tamer. 0 takes the likeliest token.")] = 0.8,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Draw from this much of the probability.")] = 0.9,
    seed: Annotated[int | None, typer.Option(min=0, max=LARGEST_SEED, help="Default: a new one each time.")] = None,
    jsonl: Annotated[
        bool, typer.Option("--jsonl", help='Print a line of JSON for each prompt, with "prompt" and "completion".')
    ] = False,
) -> None:
    """Write text with an RWKV-7 checkpoint."""
    from fla_book.tools.language import writer

    sampling = writer.Sampling(
        max_new_tokens, temperature, top_p, seed, stop_texts=stop or [], stop_tokens=stop_token or []
    )
    with memory_explained("use a smaller model or fewer prompts, or a machine with more"):
        writer.write(checkpoint, state, prompt or [""], sampling, as_jsonl=jsonl)
