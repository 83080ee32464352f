"""`nemoserve`, with faults put in. Usage: sabotage.py FAULT,FAULT... ARGUMENT...

Each fault is in this process: it writes the checkpoint, and on a serving cluster it also runs the ingress.
"""

import os
import sys

from nemoserve.cli.main import main


def replace(owner, name, replacement):
    """Like `setattr`, but it fails if the product has no such name, since the fault would then do nothing."""
    assert hasattr(owner, name), f"{owner} has no {name}"
    setattr(owner, name, replacement)


def break_weights():
    """One worker's share of one matrix, at TP 8, is lost."""
    from nemoserve_ray.selftest import specimen

    key = "model.decoder.layers.2.mlp.linear_fc2.weight"
    write_whole = specimen.write_nemo_file

    def write_damaged(path, config, weights):
        if key in weights:
            weights = {**weights, key: weights[key].clone()}
            weights[key][:, :128] = 0
        write_whole(path, config, weights)

    replace(specimen, "write_nemo_file", write_damaged)


def break_adapter():
    """It is served at half its strength."""
    from nemoserve_ray.selftest import specimen

    specimen._LORA["alpha"] //= 2


def break_resumption():
    """The next replica is told of all the tokens so far, but of a wrong one at the end."""

    from nemoserve_ray.ingress.routing import sent_answer

    resumption = sent_answer.Resumption
    replace(sent_answer, "Resumption", lambda token_ids, *rest: resumption([*token_ids[:-1], 3], *rest))


def break_abort():
    """The ingress does not hear that a client has left."""
    from nemoserve_ray.selftest import own_ingress

    async def answer(ingress, scope, receive, send):
        await ingress._app(scope, receive, send)

    replace(own_ingress._Ingress, "_answer", answer)


FAULTS = {"weights": break_weights, "adapter": break_adapter, "resumption": break_resumption, "abort": break_abort}


def run_with_faults(faults, arguments):
    from nemoserve_ray.selftest import scratch

    driver_environment = scratch.driver_environment

    def environment_then_faults(*positional, **options):
        """The faults import Ray, which must find its environment set."""
        variables = driver_environment(*positional, **options)
        os.environ.update(variables)
        for fault in faults:
            FAULTS[fault]()
        return variables

    replace(scratch, "driver_environment", environment_then_faults)
    return main(arguments)


if __name__ == "__main__":
    sys.exit(run_with_faults(sys.argv[1].split(","), sys.argv[2:]))
