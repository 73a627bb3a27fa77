//! The store of one request: the thread's database, or the request's own cookie.

use std::sync::Arc;

use super::cookie::CookieStore;
use super::{DatabaseStore, LoadedSession, SessionStore, StoreResult};
use crate::config::Realm;
use crate::session::cookie::CookieChange;
use crate::session::{CommitOutcome, Credential, NewSession, SessionId, Termination, Update};

pub enum RequestStore<'a> {
    Database(&'a Arc<DatabaseStore>),
    Cookie(Box<CookieStore<'a>>),
}

impl RequestStore<'_> {
    pub fn as_database(&self) -> Option<&Arc<DatabaseStore>> {
        match self {
            Self::Database(database) => Some(database),
            Self::Cookie(_) => None,
        }
    }

    /// Converts the token change that a commit decided on into the change of the client's cookie.
    pub fn encode_cookie_change(&self, change: CookieChange) -> CookieChange {
        match (self, change) {
            (Self::Cookie(store), CookieChange::Keep | CookieChange::Set { .. }) => {
                store.take_cookie_change()
            }
            (_, change) => change,
        }
    }
}

macro_rules! delegate {
    ($($method:ident($($argument:ident: $type:ty),*) -> $result:ty;)+) => {
        $(async fn $method(&self, $($argument: $type),*) -> StoreResult<$result> {
            match self {
                Self::Database(store) => store.$method($($argument),*).await,
                Self::Cookie(store) => store.$method($($argument),*).await,
            }
        })+
    };
}

impl SessionStore for RequestStore<'_> {
    delegate! {
        load_session(realm: &Realm, id: SessionId) -> Option<LoadedSession>;
        load_for_request(realm: &Realm, credential: Credential) -> Option<LoadedSession>;
        create_session(realm: &Realm, new: &NewSession) -> CommitOutcome;
        update_session(realm: &Realm, credential: Credential, update: &Update) -> CommitOutcome;
        end_session(realm: &Realm, credential: Credential, termination: &Termination) -> CommitOutcome;
    }
}
