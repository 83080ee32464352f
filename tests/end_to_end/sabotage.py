"""`nemoserve`, with faults put in. Usage: sabotage.py FAULT,FAULT... ARGUMENT...

Each fault is in this process: it writes the checkpoint, and on a serving cluster it also runs the ingress.
"""

import os
import sys

from nemoserve.cli.main import main


def break_weights():
    """One worker's share of one matrix, at TP 8, is lost."""
    from nemoserve_ray.selftest import specimen

    key, write = "model.decoder.layers.2.mlp.linear_fc2.weight", specimen.write_nemo_file

    def write_damaged(path, config, weights):
        if key in weights:
            weights = {**weights, key: weights[key].clone()}
            weights[key][:, :128] = 0
        write(path, config, weights)

    specimen.write_nemo_file = write_damaged


def break_adapter():
    """It is served at half its strength."""
    from nemoserve_ray.selftest import specimen

    specimen._LORA["alpha"] //= 2


def break_resumption():
    """The next replica is told of all the tokens so far, but of a wrong one at the end."""
    from nemoserve_ray.ingress.routing import relay

    resumption = relay.Resumption
    relay.Resumption = lambda token_ids, *rest: resumption([*token_ids[:-1], 3], *rest)


def break_abort():
    """The ingress does not hear that a client has left."""
    from nemoserve_ray.selftest import own_ingress

    async def answer(ingress, scope, receive, send):
        await ingress._app(scope, receive, send)

    own_ingress._Ingress._answer = answer


if __name__ == "__main__":
    from nemoserve_ray.selftest import scratch

    def environment_then_faults(*arguments, environment=scratch.driver_environment, **options):
        """The faults import Ray, which must find its environment set."""
        os.environ.update(variables := environment(*arguments, **options))
        for fault in sys.argv[1].split(","):
            globals()[f"break_{fault}"]()
        return variables

    scratch.driver_environment = environment_then_faults
    sys.exit(main(sys.argv[2:]))
