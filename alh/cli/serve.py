"""`alh serve`"""

from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand

from alh.canary import PAIR_NAMES
from alh.engine.options import Fault, Options, parse_faults, parse_retention
from alh.errors import ENGINE_LIBRARIES, require_libraries


class PlainHelp(TyperCommand):
    """The flags have vLLM's long names, which the usual table cuts short in 80 columns."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.rich_markup_mode = None


def serve(
    model: Annotated[
        str,
        Option(metavar="NAME|DIR", help=f"A shipped pair ({', '.join(PAIR_NAMES)}) or a Llama checkpoint."),
    ] = Options.model,
    draft: Annotated[str | None, Option(metavar="DIR", help="An EAGLE-3 head for the model.")] = None,
    draft_tokens: Annotated[
        int | None,
        Option(metavar="K", help="Tokens drafted a step; 0 turns speculation off.", show_default="5"),
    ] = None,
    host: Annotated[str, Option(help="The address to listen on. There is no authentication.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free port.")] = 8000,
    served_model_name: Annotated[
        str | None, Option(help="The model's name in the API.", show_default="--model")
    ] = None,
    max_num_seqs: Annotated[int, Option(help="Requests that run at once.")] = Options.max_num_seqs,
    max_num_batched_tokens: Annotated[
        int, Option(help="Tokens computed a step.")
    ] = Options.max_num_batched_tokens,
    max_model_len: Annotated[
        int | None, Option(help="The context limit.", show_default="what the model and the cache allow")
    ] = None,
    block_size: Annotated[int, Option(help="Tokens in a KV block.")] = Options.block_size,
    kv_blocks: Annotated[
        int | None, Option(help="Blocks in the KV cache.", show_default="131,072 tokens or 1 GiB")
    ] = None,
    enable_prefix_caching: Annotated[bool, Option(help="Reuse the KV of shared prefixes.")] = True,
    prefix_cache_retention_interval: Annotated[
        str,
        Option(
            metavar="N|dense",
            help="Keep windows and recurrent states every N tokens; 0: only at prompt ends and junctions.",
        ),
    ] = "0",
    device: Annotated[str, Option(metavar="cpu|cuda", help="Where the model runs.")] = Options.device,
    fault: Annotated[
        list[str] | None,
        # A paragraph that starts with \b is not wrapped, which would break the names at their hyphens.
        Option(metavar="NAME", help="\n".join(["\b", "Switch on a real bug; repeatable:", *Fault])),
    ] = None,
) -> None:
    """Run the embedded engine: a small inference server that speaks vLLM's API.

    Example: alh serve --port 8000 --fault stale-lookahead
    """
    options = Options(
        model=model,
        draft=draft,
        served_model_name=served_model_name,
        draft_tokens=draft_tokens,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        max_model_len=max_model_len,
        block_size=block_size,
        kv_blocks=kv_blocks,
        enable_prefix_caching=enable_prefix_caching,
        retention_interval=parse_retention(prefix_cache_retention_interval),
        device=device,
        faults=parse_faults(fault or []),
    )
    require_libraries(ENGINE_LIBRARIES, "the embedded engine")
    from alh.engine.server import run_server

    run_server(options, host, port)
