//! The session cache on Redis: its leases, their revocation, and deferred touches.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

fn log_in(proxy: &ProxyProcess) -> (String, String) {
    let response =
        post("/").session_login("ada").session_set(json!({"n": 0})).send_to(proxy).assert_status(200);
    (response.session_cookie().unwrap(), response.session_id().unwrap())
}

fn read_number(proxy: &ProxyProcess, cookie: &str) -> u64 {
    get("/account").cookie(cookie).send_to(proxy).assert_status(200).session_data()["n"].as_u64().unwrap()
}

fn add_one(proxy: &ProxyProcess, cookie: &str) {
    post("/").session_add(json!({"n": 1})).cookie(cookie).send_to(proxy).assert_status(200);
}

fn count_revocations(proxy: &ProxyProcess, result: &str) -> f64 {
    proxy.get_metric(&format!("lease_revocations_total{{result=\"{result}"))
}

/// The first proxy connects through the `FaultProxy`, and the second directly.
fn start_with_one_faulty_link() -> (TestEnvironment, FaultProxy) {
    let (mut env, fault_proxy) = TestEnvironment::start_with_fault_proxy(RedisServer::start(), "");
    let config = env.config.replace(&fault_proxy.address.to_string(), &env.redis().address.to_string());
    env.proxies[1] = ProxyProcess::start(&config);
    env.allow_error("the store");
    (env, fault_proxy)
}

#[test]
fn cached_reads_send_no_command_of_their_own() {
    let env = TestEnvironment::start(StoreKind::Redis);
    let (cookie, _) = log_in(&env.proxies[0]);
    env.proxies.iter().for_each(|proxy| proxy.wait_until_cached(&cookie));
    let count_reads = || env.proxies.each_ref().map(|proxy| proxy.count_cached_reads());
    let (initial_counts, initial_get_count, started_at) =
        (count_reads(), env.redis().get_info_value("cmdstat_get:calls"), Instant::now());
    (0..200).for_each(|index| assert_eq!(read_number(&env.proxies[index % 2], &cookie), 0));
    assert_eq!(count_reads(), initial_counts.map(|count| count + 100));
    // Each proxy renews its lease at most every 160 ms.
    let renewal_count = env.redis().get_info_value("cmdstat_get:calls") - initial_get_count;
    assert!(u128::from(renewal_count) <= 2 * (started_at.elapsed().as_millis() / 160 + 2), "{renewal_count}");
}

#[test]
fn commit_revokes_the_other_proxys_lease() {
    for (program, topology) in
        [(REDIS, Topology::Standalone), (REDIS, Topology::Cluster), (VALKEY, Topology::Sentinel)]
    {
        let deployment = RedisDeployment::start(program, topology, 60_000);
        let env = TestEnvironment::start_with_store_url(&deployment.url, None, "");
        let ([holder, writer], (cookie, id)) = (&env.proxies, log_in(&env.proxies[0]));
        writer.wait_until_cached(&cookie);
        holder.wait_until_cached(&cookie);
        add_one(writer, &cookie);
        assert_eq!([holder, writer].map(|proxy| read_number(proxy, &cookie)), [1, 1]);
        holder.wait_until_cached(&cookie);
        writer.call_admin_api(build_request("DELETE", &format!("/v1/sessions/{id}"))).assert_status(204);
        get("/account").cookie(&cookie).send_to(holder).assert_status(401);
        assert_eq!(count_revocations(writer, ""), 2.0);
        assert!(count_revocations(writer, "acknowledged") > 0.0);
    }
}

#[test]
fn paused_holder_delays_a_commit_and_reads_nothing_stale() {
    let env = TestEnvironment::start(StoreKind::Redis);
    let ([holder, writer], (cookie, _)) = (&env.proxies, log_in(&env.proxies[0]));
    holder.wait_until_cached(&cookie);
    let mut connection = RawConnection::connect(holder.address);
    let read_request = get("/account").cookie(&cookie).to_bytes();
    connection.send_request(&read_request).assert_status(200);
    holder.send_signal(Signal::STOP);
    (0..3).for_each(|_| add_one(writer, &cookie));
    connection.send(&read_request);
    holder.send_signal(Signal::CONT);
    assert_eq!(connection.read_message().unwrap().session_data(), json!({"n": 3}));
    assert_eq!(count_revocations(writer, "timed_out"), 1.0);
}

#[test]
fn killed_holder_delays_one_commit_and_stopped_holder_none() {
    for (signal, expected_count) in [(Signal::KILL, 1.0), (Signal::INT, 0.0)] {
        let mut env = TestEnvironment::start(StoreKind::Redis);
        let cookies = [(); 3].map(|()| log_in(&env.proxies[0]).0);
        cookies.iter().for_each(|cookie| env.proxies[0].wait_until_cached(cookie));
        env.proxies[0].send_signal(signal);
        env.proxies[0].wait_for_exit();
        wait_until("Redis to close the subscription", || {
            env.redis().run_command::<Vec<String>>(&["PUBSUB", "CHANNELS"]).len() == 1
        });
        cookies.iter().for_each(|cookie| add_one(&env.proxies[1], cookie));
        assert_eq!(count_revocations(&env.proxies[1], ""), expected_count);
    }
}

/// In the second case, Redis has closed the holder's connection and the holder does not know it.
#[test]
fn partitioned_holder_reads_nothing_stale() {
    for closes_connection in [false, true] {
        let (env, fault_proxy) = start_with_one_faulty_link();
        let ([holder, writer], (cookie, _)) = (&env.proxies, log_in(&env.proxies[0]));
        holder.wait_until_cached(&cookie);
        fault_proxy.is_partitioned.store(true, SeqCst);
        if closes_connection {
            env.redis().run_command::<()>(&["CLIENT", "KILL", "TYPE", "pubsub"]);
        }
        add_one(writer, &cookie);
        let mut connection = RawConnection::connect(holder.address);
        connection.send(get("/account").cookie(&cookie).to_bytes());
        // A stale read would be answered during the partition.
        sleep_for(100);
        fault_proxy.is_partitioned.store(false, SeqCst);
        assert_eq!(connection.read_message().unwrap().session_data(), json!({"n": 1}));
        holder.wait_until_cached(&cookie);
    }
}

/// The revocation arrives while the holder still waits for the reply to its own commit.
#[test]
fn lease_that_is_revoked_before_its_commit_returns_is_not_used() {
    let (env, fault_proxy) = start_with_one_faulty_link();
    let ([holder, writer], (cookie, id)) = (&env.proxies, log_in(&env.proxies[0]));
    holder.wait_until_cached(&cookie);
    let held_write = post("/").session_add(json!({"n": 1})).cookie(&cookie).send_and_hold(holder);
    fault_proxy.inject_fault(Fault::DelayReply, "\"n\":1");
    std::thread::scope(|scope| {
        scope.spawn(|| held_write.release().assert_status(200));
        wait_until("the holder's commit", || {
            StoredRecord::read(env.redis(), &id).get_data() == json!({"n": 1})
        });
        add_one(writer, &cookie);
    });
    assert_eq!(read_number(holder, &cookie), 2);
}

#[test]
fn flush_and_lost_connections_empty_the_cache() {
    let env = TestEnvironment::start(StoreKind::Redis);
    let ([holder, writer], (cookie, _)) = (&env.proxies, log_in(&env.proxies[0]));
    for count in 1..=3 {
        holder.wait_until_cached(&cookie);
        env.redis().run_command::<()>(&["CLIENT", "KILL", "TYPE", "pubsub"]);
        add_one(writer, &cookie);
        assert_eq!(read_number(holder, &cookie), count);
    }
    holder.wait_until_cached(&cookie);
    env.redis().run_command::<()>(&["FLUSHALL"]);
    // The duration of a lease.
    sleep_for(250);
    get("/account").cookie(&cookie).send_to(holder).assert_status(401);
}

#[test]
fn record_that_redis_evicted_is_noticed_at_the_next_touch() {
    let env = TestEnvironment::start_with_settings(StoreKind::Redis, "session.idle_timeout = '5s'");
    let (cookie, id) = log_in(&env.proxies[0]);
    env.proxies[0].wait_until_cached(&cookie);
    let mut events = EventStream::subscribe(&env.proxies[1]);
    env.redis().run_command::<()>(&["DEL", &build_session_key(&id)]);
    let deleted_at = Instant::now();
    wait_until("the session to end", || get("/account").cookie(&cookie).send_to(&env).status() == 401);
    assert!(deleted_at.elapsed() < Duration::from_secs(4));
    assert_eq!(events.wait_for_event("expired")["data"], json!(null));
    assert_eq!(env.redis().list_keys("*:activity"), [""; 0]);
}

#[test]
fn cache_is_disabled_if_redis_refuses_a_required_command() {
    let renamed = ["CLIENT", "HELLO", "ROLE", "SUBSCRIBE"].map(|name| format!("rename-command {name} ''"));
    for settings in
        renamed.iter().map(String::as_str).chain(["user default on nopass ~* resetchannels +@all"])
    {
        let env = TestEnvironment::start_with_redis(RedisServer::start_with_settings(REDIS, settings), "");
        let (cookie, id) = log_in(&env.proxies[0]);
        for count in 1..=3 {
            add_one(&env.proxies[1], &cookie);
            (0..8).for_each(|_| assert_eq!(read_number(&env.proxies[0], &cookie), count));
        }
        assert_eq!(
            (env.proxies[0].count_cached_reads(), StoredRecord::read(env.redis(), &id).count_holders()),
            (0, 0),
            "{settings}"
        );
        if !settings.contains("HELLO") && !settings.contains("ROLE") {
            let (is_valid, report) = check_config_and_connect(&env.config);
            assert!(is_valid && report.contains("so the session cache is disabled"), "{report}");
        }
    }
}

#[test]
fn proxy_without_a_cache_revokes_leases_too() {
    let env = TestEnvironment::start(StoreKind::Redis);
    let writer = ProxyProcess::start(&format!("store.cache_size = 0\n{}", env.config));
    let (cookie, _) = log_in(&env.proxies[0]);
    env.proxies[0].wait_until_cached(&cookie);
    add_one(&writer, &cookie);
    assert_eq!(read_number(&env.proxies[0], &cookie), 1);
    (0..8).for_each(|_| assert_eq!(read_number(&writer, &cookie), 1));
    assert_eq!(writer.count_cached_reads(), 0);
}

#[test]
fn cache_stays_within_cache_size() {
    let env = TestEnvironment::start_with_settings(StoreKind::Redis, "store.cache_size = '64KiB'");
    let (proxy, login) = (
        &env.proxies[0],
        post("/").session_login("ada").session_set(json!({"n": 0, "text": "x".repeat(2048)})),
    );
    let cookies: Vec<_> = (0..64).map(|_| login.send_to(proxy).session_cookie().unwrap()).collect();
    let count_hits = |cookies: &[String]| {
        let initial_count = proxy.count_cached_reads();
        cookies.iter().for_each(|cookie| _ = read_number(proxy, cookie));
        proxy.count_cached_reads() - initial_count
    };
    wait_until("eight sessions to be cached", || count_hits(&cookies[..8]) == 8);
    (0..8).for_each(|_| assert!(count_hits(&cookies) < 32));
}

#[test]
fn slower_proxy_is_not_starved_by_continuous_commits() {
    let (env, fault_proxy) = start_with_one_faulty_link();
    let ((cookie, _), is_stopped) = (log_in(&env.proxies[1]), AtomicBool::new(false));
    fault_proxy.reply_delay_ms.store(10, SeqCst);
    let fast_count = std::thread::scope(|scope| {
        let send_continuously = |_| {
            (0..).take_while(|_| !is_stopped.load(SeqCst)).map(|_| add_one(&env.proxies[1], &cookie)).count()
        };
        let counts = scope.spawn(move || run_in_parallel(4, send_continuously));
        {
            let _stop = StopOnDrop(&is_stopped);
            (0..10).for_each(|_| add_one(&env.proxies[0], &cookie));
        }
        counts.join().unwrap().iter().sum::<usize>()
    });
    assert_eq!(read_number(&env.proxies[0], &cookie), fast_count as u64 + 10);
}

#[test]
fn touch_leaves_the_record_unchanged_and_survives_a_shutdown() {
    let mut env = TestEnvironment::start_with_settings(StoreKind::Redis, "session.idle_timeout = '10s'");
    let (cookie, id) = log_in(&env.proxies[0]);
    env.proxies[0].wait_until_cached(&cookie);
    sleep_for(1_200);
    let read_bytes =
        |env: &TestEnvironment| env.redis().run_command::<Vec<u8>>(&["GET", &build_session_key(&id)]);
    let (old_bytes, old) = (read_bytes(&env), StoredRecord::read(env.redis(), &id));
    read_number(&env.proxies[0], &cookie);
    env.proxies[0].send_signal(Signal::INT);
    env.proxies[0].wait_for_exit();
    let new = StoredRecord::read(env.redis(), &id);
    assert!(new.touched_at >= old.touched_at + 1_000);
    assert_eq!((new.expires_at - new.touched_at, read_bytes(&env)), (11_000, old_bytes));
}

#[test]
fn session_that_only_another_proxy_touches_stays_live_at_its_holder() {
    let env = TestEnvironment::start_with_settings(StoreKind::Redis, "session.idle_timeout = '3s'");
    let ([holder, other], (cookie, _)) = (&env.proxies, log_in(&env.proxies[0]));
    holder.wait_until_cached(&cookie);
    let started_at = Instant::now();
    wait_until("the holder's copy to expire", || {
        read_number(other, &cookie) == 0 && started_at.elapsed() > Duration::from_secs(4)
    });
    add_one(holder, &cookie);
    assert_eq!(read_number(holder, &cookie), 1);
}
