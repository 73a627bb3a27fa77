//! A commit that ends a session.

use super::{EventKind, NewSession};

#[derive(Clone, Debug)]
pub struct Termination {
    pub kind: EventKind,
    /// Do not end the session if its token has rotated since the request arrived.
    pub requires_current_token: bool,
    /// Starts in the same atomic step. Its id is a sibling of the ended session's.
    pub successor: Option<NewSession>,
}
