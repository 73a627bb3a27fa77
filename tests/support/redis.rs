//! A Redis or Valkey server process, and a TCP proxy that injects faults in front of it.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::thread::spawn;

use redis::FromRedisValue;

use super::{Process, TempDirectory, reserve_address};

pub const REDIS: &str = "redis-server";
pub const VALKEY: &str = "valkey-server";
pub const FORMAT_KEY: &str = "sessiongate:v1:{00}:format";

pub struct RedisServer {
    pub address: SocketAddr,
    /// The address that the proxies and the other servers connect to. It differs from `address` with TLS.
    pub advertised_address: SocketAddr,
    pub directory: TempDirectory,
    pub process: Process,
    program: &'static str,
}

impl RedisServer {
    pub fn start() -> Self {
        Self::start_with_settings(REDIS, "")
    }

    /// `settings` are lines of its config file.
    pub fn start_with_settings(program: &'static str, settings: &str) -> Self {
        let (address, directory) = (reserve_address(), TempDirectory::new());
        let common = "bind 127.0.0.1\nsave ''\nrepl-diskless-sync-delay 0";
        directory.write_file("redis.conf", format!("{common}\nport {}\n{settings}\n", address.port()));
        let mode: &[&str] = if settings.starts_with("sentinel") { &["--sentinel"] } else { &[] };
        Self {
            process: Self::spawn(program, &directory, mode),
            address,
            advertised_address: address,
            directory,
            program,
        }
    }

    fn spawn(program: &str, directory: &TempDirectory, arguments: &[&str]) -> Process {
        // tests/run installs Valkey there. The `redis-server` beside it is Valkey too.
        let installed =
            std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("target/tools/bin").join(program);
        let mut command =
            Command::new(if program == VALKEY && installed.exists() { installed } else { program.into() });
        let process = Process::spawn(
            command.arg(directory.path("redis.conf")).args(arguments).current_dir(directory.root()),
        );
        process.wait_for_log_line(match arguments {
            [] => "Ready to accept",
            ["--sentinel"] => "+monitor",
            _ => "Server initialized",
        });
        process
    }

    /// Saves the data and kills the server, so that `restart` restores the data.
    pub fn stop(&mut self) {
        self.run_command::<()>(&["SAVE"]);
        self.process.kill();
    }

    pub fn restart(&mut self, arguments: &[&str]) {
        self.process = Self::spawn(self.program, &self.directory, arguments);
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address)
    }

    #[track_caller]
    pub fn run_command<T: FromRedisValue>(&self, command: &[&str]) -> T {
        self.try_run_command(command).unwrap()
    }

    pub fn try_run_command<T: FromRedisValue>(&self, command: &[&str]) -> redis::RedisResult<T> {
        let mut connection = redis::Client::open(self.url())?.get_connection()?;
        redis::cmd(command[0]).arg(&command[1..]).query(&mut connection)
    }

    pub fn reply_contains(&self, command: &[&str], text: &str) -> bool {
        self.try_run_command::<String>(command).is_ok_and(|reply| reply.contains(text))
    }

    pub fn get_cluster_id(&self) -> String {
        self.run_command(&["CLUSTER", "MYID"])
    }

    pub fn list_keys(&self, pattern: &str) -> Vec<String> {
        self.run_command(&["KEYS", pattern])
    }

    /// The numeric `INFO` field `name`, or 0 if it is absent.
    pub fn get_info_value(&self, name: &str) -> u64 {
        let info: String = self.run_command(&["INFO", "everything"]);
        let value = info.lines().find_map(|line| line.strip_prefix(name)).unwrap_or("0");
        value.trim_start_matches([':', '=']).split(',').next().unwrap().parse().unwrap()
    }

    pub fn count_records_of_type(&self, key_type: &str) -> usize {
        self.run_command::<(u64, Vec<String>)>(&[
            "SCAN", "0", "MATCH", "*:s:*", "COUNT", "1000000", "TYPE", key_type,
        ])
        .1
        .len()
    }

    /// Has the same effect as 10 minutes without a 0.1.0 proxy.
    pub fn expire_release_detection(&self) {
        self.run_command::<()>(&["HSET", FORMAT_KEY, "detected_at", "1"]);
    }

    pub fn get_hgetall_count(&self) -> u64 {
        self.get_info_value("cmdstat_hgetall:calls")
    }

    pub fn get_write_count(&self) -> u64 {
        self.get_info_value("rdb_changes_since_last_save")
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// Closes the connection instead of forwarding the commands.
    DropRequest,
    /// Closes the connection instead of forwarding their replies.
    DropReply,
    /// Delays their replies by a second.
    DelayReply,
}

pub struct FaultProxy {
    pub address: SocketAddr,
    fault: Arc<Mutex<Option<(Fault, &'static str)>>>,
    /// The delay of each reply and push message.
    pub reply_delay_ms: Arc<AtomicU64>,
    /// While set, no data and no close passes in either direction.
    pub is_partitioned: Arc<AtomicBool>,
}

impl FaultProxy {
    pub fn start(target: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let fault_proxy = Self {
            address: listener.local_addr().unwrap(),
            fault: Arc::default(),
            reply_delay_ms: Arc::default(),
            is_partitioned: Arc::default(),
        };
        let (fault, delay) = (fault_proxy.fault.clone(), fault_proxy.reply_delay_ms.clone());
        let is_partitioned = fault_proxy.is_partitioned.clone();
        spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(target) else { continue };
                let (fault, reply_fault) = (fault.clone(), Arc::new(Mutex::new(None)));
                let reply_fault_setter = reply_fault.clone();
                spawn_copy(&client, &server, is_partitioned.clone(), move |bytes| {
                    let matches_pattern =
                        |(_, pattern): &mut (Fault, &str)| String::from_utf8_lossy(bytes).contains(*pattern);
                    let fault = fault.lock().unwrap().take_if(matches_pattern).map(|(fault, _)| fault);
                    fault.iter().for_each(|fault| *reply_fault_setter.lock().unwrap() = Some(*fault));
                    fault != Some(Fault::DropRequest)
                });
                let delay = delay.clone();
                spawn_copy(&server, &client, is_partitioned.clone(), move |_| {
                    let fault = reply_fault.lock().unwrap().take();
                    super::sleep_for(if fault == Some(Fault::DelayReply) {
                        1000
                    } else {
                        delay.load(SeqCst)
                    });
                    fault != Some(Fault::DropReply)
                });
            }
        });
        fault_proxy
    }

    /// Applies `fault` once, to the next batch of commands that contains `pattern`.
    pub fn inject_fault(&self, fault: Fault, pattern: &'static str) {
        *self.fault.lock().unwrap() = Some((fault, pattern));
    }
}

/// Copies from `source` to `destination` until `should_forward` returns false, and then closes both
/// connections.
fn spawn_copy(
    source: &TcpStream,
    destination: &TcpStream,
    is_partitioned: Arc<AtomicBool>,
    should_forward: impl Fn(&[u8]) -> bool + Send + 'static,
) {
    let (mut source, mut destination) = (source.try_clone().unwrap(), destination.try_clone().unwrap());
    destination.set_nodelay(true).unwrap();
    spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let size = source.read(&mut buffer).unwrap_or(0);
            super::wait_until("the partition to end", || !is_partitioned.load(SeqCst));
            if size == 0
                || !should_forward(&buffer[..size])
                || destination.write_all(&buffer[..size]).is_err()
            {
                break;
            }
        }
        let _ = (source.shutdown(Shutdown::Both), destination.shutdown(Shutdown::Both));
    });
}

/// Reads the minimal ACL rules from docs/redis.md, so that the documented rules are tested.
pub fn read_minimal_acl() -> String {
    let document = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/redis.md")).unwrap();
    let rules = document.split("user sessiongate on >PASSWORD").nth(1).unwrap().split("```").next().unwrap();
    rules.split_whitespace().collect::<Vec<_>>().join(" ")
}
