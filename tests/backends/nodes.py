"""A Ray cluster of several nodes, all on this machine's loopback."""

from contextlib import contextmanager, suppress

import psutil
import ray
from ray.cluster_utils import Cluster

from mfrec.backends.ray.cluster import on_loopback

# Ray's defaults take some 20 seconds to declare a node dead.
ALERT = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 4}


class Nodes:
    def __init__(self, options):
        self.cluster, self._options = Cluster(), options

    def add(self, **more):
        return self.cluster.add_node(num_cpus=1, **self._options, **more)

    def kill(self, node):
        """With all of its processes and by SIGKILL, so that it hands nothing over."""
        children = psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True)
        self.cluster.remove_node(node, allow_graceful=False)
        for process in children:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def cluster_of(count, store_bytes=200 << 20, config=ALERT):
    """Each node has one CPU. Whatever joins must do so within this, as must any process that it starts."""
    ray.shutdown()
    with on_loopback() as options:
        nodes = Nodes(options | {"object_store_memory": store_bytes})
        try:
            nodes.all = [nodes.add(_system_config=config), *(nodes.add() for _ in range(count - 1))]
            yield nodes
        finally:
            ray.shutdown()
            nodes.cluster.shutdown()
