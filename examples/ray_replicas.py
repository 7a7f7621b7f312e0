"""Replicas of the server under Ray Serve, on all the machines of a Ray cluster.

    python examples/ray_replicas.py model.gguf --replicas 2

Requests with the same header x-session-id go to the same replica, whose cache holds that conversation. If the
replica dies, another takes over, and Ray starts a new one. Each machine needs the file at the same path.
"""

import argparse
import ipaddress
import os

from ray import serve
from ray.serve.config import RequestRouterConfig
from starlette.types import ASGIApp

from gatefuse.llm import Model
from gatefuse.serve import application


@serve.ingress()
class Replica:
    def __init__(self, options: argparse.Namespace, keys: list[str]) -> None:
        model = Model(options.model, device=options.device, sequences=options.sequences)
        name = os.path.basename(options.model).removesuffix(".gguf")
        self._application = application(model, name, keys=keys, hosts=options.allow_host)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._application


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--sequences", type=int, default=64, help="that a replica runs at once")
    parser.add_argument("--host", type=ipaddress.ip_address, default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--allow-host", action="append", default=[])
    options = parser.parse_args()
    keys = os.environ.get("GATEFUSE_API_KEY", "").split()
    if not keys and not options.host.is_loopback:
        parser.error("other machines can reach that address, so set GATEFUSE_API_KEY")
    if os.path.exists(options.model):
        options.model = os.path.abspath(options.model)

    deployment = serve.deployment(
        Replica,
        num_replicas=options.replicas,
        max_ongoing_requests=2 * options.sequences,  # past that, a session spills over to the next replica
        ray_actor_options={"num_gpus": int(options.device == "cuda")},
        request_router_config=RequestRouterConfig(
            request_router_class="ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
        ),
    )
    serve.start(http_options={"host": str(options.host), "port": options.port})
    serve.run(deployment.bind(options, keys), blocking=True)


if __name__ == "__main__":
    main()
