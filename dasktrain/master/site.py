"""Opening the Dask cluster that the options ask for, and telling nodes how to join it."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
from collections.abc import AsyncIterator
from dataclasses import dataclass

from dasktrain.master.config import MasterConfig
from dasktrain.master.recorder import Recorder
from dasktrain.nodes import credentials
from dasktrain.nodes.cluster import Cluster
from dasktrain.nodes.external_cluster import ExternalCluster, ExternalScheduler
from dasktrain.nodes.membership import Membership
from dasktrain.nodes.network import Answer, Network
from dasktrain.nodes.options import Options
from dasktrain.nodes.scheduler import OwnCluster, start_cluster
from dasktrain.protocol.join_file import JoinFile, join_address, split_address


@dataclass(frozen=True)
class Site:
    """The cluster of a run: its own, or an external one, whose workers need no join file."""

    cluster: Cluster
    recorder: Recorder
    options: Options
    """The options as the run records them, with the port that was really bound."""
    join: JoinFile
    local_join: JoinFile
    """The credentials, with the address at which this machine reaches the run's own scheduler."""

    def announce(self) -> None:
        """Tell the user how to add nodes."""
        if not isinstance(self.cluster, OwnCluster):
            return
        recorder, options = self.recorder, self.options
        if options.mode == "master" and options.listen:
            has_others = options.hosts or recorder.run.inputs.pipeline.queues
            lead = "To add a node by hand" if has_others else "On each node"
            recorder.say(
                f"listening at {self.join.address}. {lead}, run this (with the path of a copy, "
                "where the node cannot see the join file):\n"
                f"  dasktrain worker {shlex.quote(str(recorder.folder.join))}"
            )
        if options.dashboard is not None:
            port = self.cluster.scheduler.service_ports["dashboard"]
            recorder.say(f"the Dask dashboard is at http://127.0.0.1:{port}/status")

    def announce_the_end(self) -> None:
        """Tell the nodes that the run has ended, so that they do not wait for another master."""
        if isinstance(self.cluster, OwnCluster):
            ended = dataclasses.replace(self.join, ended=True)
            credentials.write_join_file(self.recorder.folder, ended)


@contextlib.asynccontextmanager
async def open_site(
    network: Network, recorder: Recorder, config: MasterConfig, nodes: Membership, answer: Answer
) -> AsyncIterator[Site]:
    options, forward = config.options, network.forwarding(answer, nodes.timeout)
    if options.scheduler:
        scheduler = ExternalScheduler(options.scheduler, config.security)
        async with contextlib.aclosing(
            ExternalCluster(network, scheduler, nodes, forward, recorder.say)
        ) as external:
            yield Site(external, recorder, options, config.join, config.join)
        return
    # Workers on `hosts` come through their tunnels.
    is_private = options.mode == "run" or (options.hosts and not options.listen)
    host, port = split_address("127.0.0.1:0" if is_private else options.listen or ":0")
    scratch, dashboard = config.scratch.root, options.dashboard
    async with start_cluster(
        network, host, port, config.join, forward, scratch=scratch, dashboard=dashboard
    ) as cluster:
        join = credentials.advertise(config.join, host, cluster.port)
        credentials.write_join_file(recorder.folder, join)
        if not is_private:
            options = dataclasses.replace(options, listen=join_address(host, cluster.port))
        local_join = dataclasses.replace(join, address=cluster.address, other_addresses=[])
        yield Site(cluster, recorder, options, join, local_join)
