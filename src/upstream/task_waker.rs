//! A waker for a resource that passes from task to task. Earlier tasks get no spurious wake-ups.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;

pub struct TaskWaker {
    state: Arc<WakeState>,
    waker: Waker,
}

#[derive(Default)]
struct WakeState {
    current_task: AtomicWaker,
    is_woken: AtomicBool,
}

impl Wake for WakeState {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Release);
        self.current_task.wake();
    }
}

impl TaskWaker {
    pub fn new() -> Self {
        let state = Arc::new(WakeState::default());
        Self { waker: state.clone().into(), state }
    }

    /// A context that wakes whichever task is registered at that time.
    pub fn as_context(&self) -> Context<'_> {
        Context::from_waker(&self.waker)
    }

    pub fn register_task(&self, cx: &Context<'_>) {
        self.state.current_task.register(cx.waker());
    }

    pub fn unregister_task(&self) {
        self.state.current_task.take();
    }

    pub fn clear_woken(&self) {
        self.state.is_woken.store(false, Relaxed);
    }

    /// Ready if the waker has been woken since `clear_woken`.
    pub fn poll_woken(&self, cx: &Context<'_>) -> Poll<()> {
        let is_woken = || self.state.is_woken.load(Acquire);
        if !is_woken() {
            self.register_task(cx);
        }
        if is_woken() { Poll::Ready(()) } else { Poll::Pending }
    }
}

/// For a future that only `drive_io` can complete, and that is polled right after it.
pub fn noop_context() -> Context<'static> {
    Context::from_waker(Waker::noop())
}
