//! Lets a request finish after its client has disconnected.
//!
//! hyper drops a handler when the client disconnects. A user who clicks "log out" and closes
//! the tab must still be logged out, so the handler moves to a task of its own.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use super::downstream::InFlightRequest;

pub struct Detachable<F: Future + Unpin + 'static> {
    pending: Option<(F, Rc<InFlightRequest>)>,
}

impl<F: Future + Unpin> Detachable<F> {
    pub fn new(in_flight: Rc<InFlightRequest>, handler: F) -> Self {
        Self { pending: Some((handler, in_flight)) }
    }
}

impl<F: Future + Unpin> Future for Detachable<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        // Taken out while it runs, so that a handler that panics is not started again.
        let Some((mut handler, in_flight)) = self.pending.take() else { return Poll::Pending };
        let poll = Pin::new(&mut handler).poll(cx);
        if poll.is_pending() {
            self.pending = Some((handler, in_flight));
        }
        poll
    }
}

impl<F: Future + Unpin> Drop for Detachable<F> {
    fn drop(&mut self) {
        if let Some((handler, in_flight)) = self.pending.take() {
            in_flight.is_client_disconnected.set(true);
            tokio::task::spawn_local(async move { drop(handler.await) });
        }
    }
}

/// Allocates first, so that a large future is built in place and not copied there.
#[inline(always)]
pub fn box_in_place<F>(build: impl FnOnce() -> F) -> Pin<Box<F>> {
    let allocation = Box::new_uninit();
    Box::into_pin(Box::write(allocation, build()))
}
