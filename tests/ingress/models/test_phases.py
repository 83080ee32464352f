"""The phase that each state of a deployment amounts to, and whether `/ready` counts it as able to answer."""

from dataclasses import replace

import pytest

from nemoserve_ray.ingress.models.phases import DeploymentState, Phase, ReplicaError
from tests.ingress.helpers import INFO, RUNNING, SCALED_TO_ZERO, client_of, served_model

# The present time is 0.
RECENT_ERROR = ReplicaError("no", time=-1)
OLD_ERROR = ReplicaError("no", time=-1000)


@pytest.mark.parametrize(
    ("state", "phase", "ready_status"),
    [
        (DeploymentState(), Phase.PREPARING, 503),
        (DeploymentState(converted_percent=40), Phase.CONVERTING, 503),
        (DeploymentState(info=INFO, target=1, starting=1), Phase.STARTING, 503),
        (RUNNING, Phase.READY, 200),
        (SCALED_TO_ZERO, Phase.IDLE, 200),
        (replace(SCALED_TO_ZERO, target=1, starting=1), Phase.STARTING, 200),
        (replace(SCALED_TO_ZERO, start_error=RECENT_ERROR), Phase.FAILED, 503),
        (replace(SCALED_TO_ZERO, start_error=OLD_ERROR), Phase.IDLE, 200),
        (replace(SCALED_TO_ZERO, build_error="a broken update"), Phase.IDLE, 200),
    ],
)
async def test_the_state_decides_the_phase_and_the_readiness(state, phase, ready_status):
    model = served_model(state=state)
    assert model.status.phase == phase
    assert (await client_of(model).get("/ready")).status_code == ready_status
