//! A subscriber to `/v1/events`.

use serde_json::Value;

use super::{ADMIN_TOKEN, ProxyProcess, RawConnection, get};

pub struct EventStream {
    connection: RawConnection,
    buffer: String,
}

impl EventStream {
    pub fn subscribe(proxy: &ProxyProcess) -> Self {
        Self::subscribe_after(proxy, "")
    }

    pub fn subscribe_after(proxy: &ProxyProcess, last_event_id: &str) -> Self {
        let mut connection = RawConnection::connect(proxy.admin_address);
        let head = connection
            .send(get("/v1/events").bearer(ADMIN_TOKEN).header("Last-Event-ID", last_event_id).to_bytes())
            .read_head();
        assert_eq!(head.unwrap().assert_status(200).header("content-type"), Some("text/event-stream"));
        Self { connection, buffer: String::new() }
    }

    #[track_caller]
    pub fn read_event(&mut self) -> Value {
        let start = std::time::Instant::now();
        loop {
            let Some((block, rest)) = self.buffer.split_once("\n\n") else {
                assert!(start.elapsed() < super::WAIT_TIMEOUT, "timed out waiting for an event");
                self.buffer += str::from_utf8(&self.connection.read_chunk().unwrap()).unwrap();
                continue;
            };
            let get_field = |name| block.lines().find_map(|line| line.strip_prefix(name));
            let event = get_field("data: ").map(|data| serde_json::from_str::<Value>(data).unwrap());
            if let Some(event) = &event {
                assert_eq!(
                    (get_field("event: "), get_field("id: ")),
                    (event["kind"].as_str(), event["event_id"].as_str())
                );
            }
            self.buffer = rest.to_owned();
            if let Some(event) = event {
                return event;
            }
        }
    }

    #[track_caller]
    pub fn wait_for_event(&mut self, kind: &str) -> Value {
        std::iter::repeat_with(|| self.read_event()).find(|event| event["kind"] == kind).unwrap()
    }
}
