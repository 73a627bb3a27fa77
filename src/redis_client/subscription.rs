//! A pub/sub channel that belongs to one connection.
//!
//! Redis queues a message during `PUBLISH`, so it precedes the reply to any later command on the subscribed
//! connection. A reply that arrives while the subscription is intact therefore proves that every earlier
//! message was handled. The crate's pub/sub resubscribes after a disconnect, which hides lost messages.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

/// Each callback runs before any later reply on the connection is delivered.
pub trait Subscriber: Send + Sync {
    fn build_channel(&self, id: SubscriptionId) -> String;

    fn handle_message(self: Arc<Self>, message: &[u8]);

    /// Follows `FLUSHALL` or `FLUSHDB`.
    fn handle_flush(&self);

    /// Messages may have been lost.
    fn handle_disconnect(&self);
}

/// Random, and never used for a second connection.
pub type SubscriptionId = u64;

pub struct Subscription {
    pub id: SubscriptionId,
    pub subscriber: Arc<dyn Subscriber>,
    was_opened: AtomicBool,
    was_closed: AtomicBool,
}

impl Subscription {
    pub fn new(subscriber: Arc<dyn Subscriber>) -> Self {
        Self { id: rand::random(), subscriber, was_opened: false.into(), was_closed: false.into() }
    }

    pub fn is_intact(&self) -> bool {
        self.was_opened.load(SeqCst) && !self.was_closed.load(SeqCst)
    }

    pub fn was_closed(&self) -> bool {
        self.was_closed.load(SeqCst)
    }

    pub fn mark_opened(&self) {
        self.was_opened.store(true, SeqCst);
    }

    pub fn mark_closed(&self) {
        if self.was_opened.load(SeqCst) && !self.was_closed.swap(true, SeqCst) {
            self.subscriber.handle_disconnect();
        }
    }
}
