//! A mock upstream server. The echo backend returns each request as the response body. Request headers
//! control the response: `Status` sets the status, `Reply-NAME` adds the header `NAME`, and `Hold: KEY`
//! delays the response until `release_request(KEY)`.

use std::collections::BTreeSet;
use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{JoinHandle, spawn};

use super::connection::encode_latin1;
use super::{HttpMessage, RawConnection, WAIT_TIMEOUT, reserve_address};

type Handler = Arc<dyn Fn(RawConnection) -> io::Result<()> + Send + Sync>;

pub struct Backend {
    pub address: SocketAddr,
    handler: Handler,
    state: Arc<State>,
    acceptor: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct State {
    is_stopping: AtomicBool,
    streams: Mutex<Vec<std::sync::Weak<TcpStream>>>,
    request_count: AtomicUsize,
}

/// The `Hold` keys of the requests that have reached a backend, and the keys that have been released.
static HOLD_KEYS: Mutex<(BTreeSet<String>, BTreeSet<String>)> =
    Mutex::new((BTreeSet::new(), BTreeSet::new()));
static HOLD_KEYS_CHANGED: Condvar = Condvar::new();

impl Backend {
    pub fn start_echo(name: &str) -> Self {
        Self::start_echo_at(name, reserve_address())
    }

    pub fn start_echo_at(name: &str, address: SocketAddr) -> Self {
        let (name, state) = (name.to_owned(), Arc::new(State::default()));
        let handler_state = state.clone();
        let handler = move |mut connection: RawConnection| loop {
            let request = connection.read_message()?;
            handler_state.request_count.fetch_add(1, SeqCst);
            Self::send_echo_response(&name, &request, &mut connection)?;
        };
        Self::new(address, Arc::new(handler), state)
    }

    /// Calls `handler` for each connection.
    pub fn start_with_handler(
        handler: impl Fn(RawConnection) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::new(reserve_address(), Arc::new(handler), Arc::default())
    }

    /// Sends `response` to the first request of each connection, and closes the connection.
    pub fn start_with_response(response: &'static str) -> Self {
        Self::start_with_handler(move |mut connection| {
            connection.read_message().and_then(|_| connection.try_send(response))
        })
    }

    fn new(address: SocketAddr, handler: Handler, state: Arc<State>) -> Self {
        let mut backend = Self { address, handler, state, acceptor: None };
        backend.start();
        backend
    }

    pub fn send_echo_response(
        name: &str,
        request: &HttpMessage,
        connection: &mut RawConnection,
    ) -> io::Result<()> {
        if let Some(key) = request.header("hold") {
            HOLD_KEYS.lock().unwrap().0.insert(key.to_owned());
            HOLD_KEYS_CHANGED.notify_all();
            drop(
                HOLD_KEYS_CHANGED.wait_timeout_while(HOLD_KEYS.lock().unwrap(), WAIT_TIMEOUT, |keys| {
                    !keys.1.contains(key)
                }),
            );
        }
        let mut echo = format!("{}\r\n", request.start_line);
        let mut head =
            format!("HTTP/1.1 {} Fine\r\nBackend: {name}\r\n", request.header("status").unwrap_or("200"));
        for (name, value) in request.headers.iter().chain(&request.trailers) {
            match name.to_lowercase().strip_prefix("reply-") {
                Some(name) => head += &format!("{name}: {value}\r\n"),
                None => echo += &format!("{name}: {value}\r\n"),
            }
        }
        let echo = [encode_latin1(&echo), b"\r\n".into(), request.body.clone()].concat();
        head += &format!("Content-Length: {}\r\n\r\n", echo.len());
        connection.try_send(
            [encode_latin1(&head), if request.start_line.starts_with("HEAD") { Vec::new() } else { echo }]
                .concat(),
        )
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn request_count(&self) -> usize {
        self.state.request_count.load(SeqCst)
    }

    pub fn connection_count(&self) -> usize {
        self.state.streams.lock().unwrap().len()
    }

    pub fn start(&mut self) {
        // A child process between fork and exec can briefly keep the old listener open.
        let listener = super::wait_for("the backend's port", || TcpListener::bind(self.address).ok());
        let (handler, state) = (self.handler.clone(), self.state.clone());
        state.is_stopping.store(false, SeqCst);
        self.acceptor = Some(spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| !state.is_stopping.load(SeqCst)) {
                let (handler, handle) = (handler.clone(), Arc::new(stream.try_clone().unwrap()));
                state.streams.lock().unwrap().push(Arc::downgrade(&handle));
                spawn(move || {
                    drop((handler(RawConnection::from_tcp(stream)), handle.shutdown(Shutdown::Both)))
                });
            }
            let _ = socket2::SockRef::from(&listener).shutdown(Shutdown::Both);
        }));
    }

    /// Simulates a crash: closes the listener and every connection.
    pub fn stop(&mut self) {
        let Some(acceptor) = self.acceptor.take() else { return };
        self.state.is_stopping.store(true, SeqCst);
        drop(TcpStream::connect(self.address));
        acceptor.join().unwrap();
        for stream in self.state.streams.lock().unwrap().iter().filter_map(|stream| stream.upgrade()) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.stop();
    }
}

pub fn wait_until_held(key: &str) {
    let (guard, wait_result) = HOLD_KEYS_CHANGED
        .wait_timeout_while(HOLD_KEYS.lock().unwrap(), WAIT_TIMEOUT, |keys| !keys.0.contains(key))
        .unwrap();
    drop(guard);
    assert!(!wait_result.timed_out(), "the request with hold key {key} did not reach a backend");
}

pub fn release_request(key: &str) {
    HOLD_KEYS.lock().unwrap().1.insert(key.to_owned());
    HOLD_KEYS_CHANGED.notify_all();
}
