"""The options of `fla-book train` and `fla-book generate`.

Each imports its work late, because `fla-book extract` has to start even when the extracted modules are broken.
"""

from pathlib import Path
from typing import Annotated, Any

import typer

from fla_book.tools.errors import memory_explained
from fla_book.tools.language.settings import SAVE_EVERY, WITH_KERNELS, WITHOUT_KERNELS
from fla_book.tools.paths import path_to_read, path_to_write

INTERRUPTED, LARGEST_SEED = 130, 2**63 - 1


def setting(name: str, meaning: str, **limits: Any) -> Any:
    large, small = getattr(WITH_KERNELS, name), getattr(WITHOUT_KERNELS, name)
    default = large if large == small else f"{large}, or {small} with no GPU for the kernels"
    return typer.Option(help=f"{meaning}. Default: {default}.", **limits)


def train(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[TEXT_FILE]...",
            parser=path_to_read,
            help="UTF-8 text, read end to end. Default: the book's chapters.",
        ),
    ] = None,
    out: Annotated[
        Path,
        typer.Option(metavar="DIR", parser=path_to_write, help="The run's folder. If it holds a run, that is resumed."),
    ] = Path("rwkv7-run"),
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
            min=1, help=f"Steps between held-out losses and checkpoints. Default: the run's own, or {SAVE_EVERY}."
        ),
    ] = None,
    kernels: Annotated[bool | None, typer.Option(help="Use the Triton kernels. Default: on a GPU that can.")] = None,
    shard: Annotated[bool, typer.Option("--shard", help="Under torchrun, use FSDP2 in place of DDP.")] = False,
) -> None:
    """Train a byte-level RWKV-7 model, and keep the one with the lowest held-out loss.

    After Ctrl-C or a kill, run the same command to resume.
    """
    from fla_book.tools.language import trainer

    sizes = {"width": width, "layers": layers, "head_size": head_size, "batch": batch, "length": length}
    asked = {
        name: each for name, each in (sizes | {"steps": steps, "lr": lr, "seed": seed}).items() if each is not None
    }
    with memory_explained("lower --batch, --length or --width, with another --out if the run has begun"):
        is_finished = trainer.train(files or [], out, asked, save_every=save_every, kernels=kernels, shard=shard)
    if not is_finished:
        raise typer.Exit(INTERRUPTED)


def generate(
    checkpoint: Annotated[
        Path,
        typer.Argument(
            parser=path_to_read, help="A .pth file, for bytes or for RWKV's World vocabulary, or a run's folder."
        ),
    ],
    prompt: Annotated[str, typer.Option(help="The text to go on from. Default: the start of a line.")] = "",
    max_new_tokens: Annotated[int, typer.Option(min=0, help="The most tokens to write.")] = 400,
    temperature: Annotated[float, typer.Option(min=0, help="Lower is tamer. 0 takes the likeliest token.")] = 0.8,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Draw from this much of the probability.")] = 0.9,
    seed: Annotated[int | None, typer.Option(min=0, max=LARGEST_SEED, help="Default: a new one each time.")] = None,
) -> None:
    """Write text with an RWKV-7 checkpoint."""
    from fla_book.tools.language import writer

    with memory_explained("use a smaller model, or a machine with more"):
        writer.write(checkpoint, prompt, max_new_tokens, temperature=temperature, top_p=top_p, seed=seed)
