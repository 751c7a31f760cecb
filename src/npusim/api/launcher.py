"""torch_npu's launcher: torchrun with one more option, which only spreads the load of its store.

Source: Ascend/pytorch:torch_npu/distributed/run.py.
"""

from argparse import Namespace
from collections.abc import Sequence

from torch.distributed import run
from torch.distributed.argparse_util import env
from torch.distributed.elastic.multiprocessing.errors import record


def parse_args(args: Sequence[str] | None) -> Namespace:
    parser = run.get_args_parser()
    parser.add_argument("--enable_tiered_parallel_tcpstore", action=env, default="false")
    return parser.parse_args(args)


@record
def main(args: Sequence[str] | None = None) -> None:
    run.run(parse_args(args))
