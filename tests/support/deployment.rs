//! Redis deployments: standalone, Sentinel and Cluster.

use super::{RedisServer, reserve_address, wait_for, wait_until};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Topology {
    Standalone,
    Sentinel,
    Cluster,
}

pub struct RedisDeployment {
    pub topology: Topology,
    pub url: String,
    pub nodes: Vec<RedisServer>,
    pub sentinels: Vec<RedisServer>,
}

/// With these settings, acknowledged writes survive a kill and a restart.
const PERSISTENCE_SETTINGS: &str = "appendonly yes\nappendfsync no";

impl RedisDeployment {
    /// A primary that does not respond for `down_after_ms` is failed over.
    pub fn start(program: &'static str, topology: Topology, down_after_ms: u32) -> Self {
        Self::start_with_tls(program, topology, down_after_ms, None)
    }

    /// `tls_settings` are the config lines that name the certificates. If they are given, the servers and
    /// the proxies use TLS, and only the test's own commands use the plaintext port.
    pub fn start_with_tls(
        program: &'static str,
        topology: Topology,
        down_after_ms: u32,
        tls_settings: Option<&str>,
    ) -> Self {
        let start_server = |settings: &str| {
            let Some(tls_settings) = tls_settings else {
                return RedisServer::start_with_settings(program, settings);
            };
            let tls_address = reserve_address();
            let tls_port_settings = format!(
                "tls-port {}\ntls-auth-clients no\ntls-replication yes\ntls-cluster yes",
                tls_address.port()
            );
            let mut server = RedisServer::start_with_settings(
                program,
                &format!("{settings}\n{tls_port_settings}\n{tls_settings}"),
            );
            server.advertised_address = tls_address;
            server
        };
        let start_node = |settings: &str| start_server(&format!("{PERSISTENCE_SETTINGS}\n{settings}"));
        let join_addresses = |servers: &[RedisServer]| {
            servers.iter().map(|server| server.advertised_address.to_string()).collect::<Vec<_>>().join(",")
        };
        let scheme = if tls_settings.is_some() { "rediss" } else { "redis" };
        let (mut nodes, mut sentinels) = (Vec::new(), Vec::new());
        let url = match topology {
            Topology::Standalone => {
                format!("{scheme}://{}", nodes.push_mut(start_node("")).advertised_address)
            }
            Topology::Sentinel => {
                let port = nodes.push_mut(start_node("")).advertised_address.port();
                nodes.push(start_node(&format!("replicaof 127.0.0.1 {port}")));
                wait_until("the replica to connect", || nodes[0].get_info_value("connected_slaves") == 1);
                let monitor_settings = format!(
                    "sentinel monitor main 127.0.0.1 {port} 2\nsentinel down-after-milliseconds main {down_after_ms}"
                );
                sentinels.extend((0..3).map(|_| {
                    start_server(&format!("{monitor_settings}\nsentinel failover-timeout main 3000"))
                }));
                format!("{scheme}+sentinel://{}/main", join_addresses(&sentinels))
            }
            Topology::Cluster => {
                let settings = format!(
                    "cluster-enabled yes\ncluster-node-timeout {down_after_ms}\ncluster-replica-validity-factor 0"
                );
                nodes.extend((0..6).map(|_| start_node(&settings)));
                form_cluster(&nodes);
                format!("{scheme}+cluster://{}", join_addresses(&nodes[..2]))
            }
        };
        let deployment = Self { topology, url, nodes, sentinels };
        deployment.wait_until_converged();
        deployment
    }

    pub fn list_primary_indexes(&self) -> Vec<usize> {
        (0..self.nodes.len())
            .filter(|&index| self.nodes[index].reply_contains(&["INFO", "replication"], "role:master"))
            .collect()
    }

    /// Waits until each primary has a connected replica and all servers agree on the roles.
    pub fn wait_until_converged(&self) {
        wait_until("the deployment to converge", || {
            let primaries = self.list_primary_indexes();
            let is_replication_up = |index: usize| {
                self.nodes[index].reply_contains(
                    &["INFO", "replication"],
                    if primaries.contains(&index) { "state=online" } else { "link_status:up" },
                )
            };
            let is_replicated =
                primaries.len() * 2 == self.nodes.len() && (0..self.nodes.len()).all(is_replication_up);
            let is_sentinel_converged = |sentinel: &RedisServer| {
                let state: std::collections::HashMap<String, String> =
                    sentinel.run_command(&["SENTINEL", "MASTER", "main"]);
                state["flags"] == "master"
                    && state["num-other-sentinels"] == "2"
                    && state["port"] == self.nodes[primaries[0]].advertised_address.port().to_string()
            };
            match self.topology {
                Topology::Standalone => true,
                Topology::Sentinel => is_replicated && self.sentinels.iter().all(is_sentinel_converged),
                Topology::Cluster => {
                    is_replicated
                        && self
                            .nodes
                            .iter()
                            .all(|node| node.reply_contains(&["CLUSTER", "INFO"], "cluster_state:ok"))
                }
            }
        });
    }
}

fn form_cluster(nodes: &[RedisServer]) {
    for (index, [first_slot, last_slot]) in
        [["0", "5460"], ["5461", "10922"], ["10923", "16383"]].into_iter().enumerate()
    {
        nodes[index].run_command::<()>(&["CLUSTER", "ADDSLOTSRANGE", first_slot, last_slot]);
        nodes[index].run_command::<()>(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]);
    }
    for (index, node) in nodes.iter().enumerate() {
        nodes[..index].iter().for_each(|other| {
            node.run_command(&["CLUSTER", "MEET", "127.0.0.1", &other.advertised_address.port().to_string()])
        });
    }
    for (primary, replica) in nodes.iter().zip(&nodes[3..]) {
        wait_for("CLUSTER REPLICATE to succeed", || {
            replica.try_run_command::<()>(&["CLUSTER", "REPLICATE", &primary.get_cluster_id()]).ok()
        });
    }
}
