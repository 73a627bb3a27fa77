//! The error of a store call, which says whether the call can have taken effect.

use std::sync::Arc;

use crate::telemetry::{METRICS, throttled};

const CORRUPT_RECORD: &str = "a record is not in the storage format";

pub type StoreResult<T> = Result<T, StoreError>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    /// The call changed nothing.
    #[error("the store is unavailable: {0}")]
    Unavailable(Arc<str>),
    /// The call may have taken effect, or may still do so.
    #[error("the store did not confirm: {0}")]
    Unconfirmed(Arc<str>),
}

impl StoreError {
    pub(super) fn unavailable(cause: impl ToString) -> Self {
        Self::Unavailable(cause.to_string().into())
    }

    pub(super) fn unconfirmed(cause: impl ToString) -> Self {
        Self::Unconfirmed(cause.to_string().into())
    }

    pub(super) fn corrupt_record() -> Self {
        Self::unavailable(CORRUPT_RECORD)
    }

    pub(super) fn is_corrupt_record(&self) -> bool {
        self.cause() == CORRUPT_RECORD
    }

    /// For a call that precedes the commit, so that nothing has changed for the client.
    pub fn into_unavailable(self) -> Self {
        Self::unavailable(self.cause())
    }

    /// For a call that follows the commit, so that the error does not claim that nothing has changed.
    pub fn into_unconfirmed(self) -> Self {
        Self::unconfirmed(self.cause())
    }

    pub fn cause(&self) -> &str {
        let (Self::Unavailable(cause) | Self::Unconfirmed(cause)) = self;
        cause
    }
}

/// For a write that the backend did not request, such as a touch.
pub fn log_best_effort_error(error: &StoreError) {
    METRICS.failed_touches.inc();
    throttled!(warn, cause = error.to_string(), "a best-effort session write failed");
}
