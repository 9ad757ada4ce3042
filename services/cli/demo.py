"""`triptych demo`"""

from typing import Annotated

import typer

from triptych.runners.precision import Precision
from triptych.services.bench.inputs import SAMPLE_PHOTO
from triptych.services.cli.ask import ask
from triptych.services.cli.lifecycle import running
from triptych.services.cli.serve import PrecisionFlag, gateway_address, prepare
from triptych.services.cli.status import status
from triptych.services.settings import LOOPBACK, Settings
from triptych.services.topology import Topology

SAMPLE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = ("Describe this picture in one sentence.", "What time of day is it?")


def demo(
    model: Annotated[str, typer.Argument(help="A model that takes pictures.")] = SAMPLE_MODEL,
    precision: PrecisionFlag = Precision.AUTO,
) -> None:
    """Start encoder, prefill and decode on Ray, ask twice about a photograph, and stop."""
    from triptych.services.hosting import listen

    with listen(LOOPBACK, 0) as one, listen(LOOPBACK, 0) as other:
        grpc_port, http_port = one.getsockname()[1], other.getsockname()[1]
    settings = Settings(model, model, precision.resolve(), grpc_port=grpc_port, http_port=http_port)
    address = gateway_address(settings)
    with running(prepare(settings, Topology.E_P_D), address):
        print()
        status(address)
        for question in QUESTIONS:
            print(f"\n> {SAMPLE_PHOTO.name}: {question}", flush=True)
            ask(question, [str(SAMPLE_PHOTO)], max_tokens=64, stages=True, address=address)
        print()
