"""A script: explains the job in this folder on two Ray nodes, and kills a worker part way."""

import json
import os
import signal

from ray._private import state
from ray.cluster_utils import Cluster

from onnxcshap import Store, explain_dataset
from onnxcshap.dataset.ray_session import on_loopback

seen = {}


def kill_a_worker(done, total):
    if not done or seen:
        return
    workers = [
        actor
        for actor in state.actors().values()
        if "ChunkWorker" in actor["ActorClassName"] and actor["State"] == "ALIVE"
    ]
    if len(workers) == 2:
        os.kill(workers[0]["Pid"], signal.SIGKILL)
        seen["nodes"] = len({actor["Address"]["NodeID"] for actor in workers})
        seen["pending"] = Store("s.zarr").counts()["pending"]


with on_loopback():
    cluster = Cluster()
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, include_dashboard=False)
        options = {"method": "expected-gradients", "samples": 16, "seed": 5, "chunk_size": 2}
        explain_dataset(
            "model.onnx",
            "x.npy",
            "s.zarr",
            "b.npy",
            ray=cluster.address,
            progress=kill_a_worker,
            **options,
        )
    finally:
        cluster.shutdown()
print(json.dumps(seen))
