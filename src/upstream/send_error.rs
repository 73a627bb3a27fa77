//! Why one attempt to send a request got no response head.

use std::error::Error;
use std::task::{Context, Poll};

use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::TrySendError;

use super::error::UploadError;
use super::idle_timer::IdleTimer;
use super::request_body::RequestBody;
use crate::http_client::format_error_chain;

pub enum SendError {
    Timeout,
    Upload(UploadError),
    Broken {
        cause: String,
        /// The server has reported that it did not process the request.
        was_refused: bool,
        unsent_body: Option<RequestBody>,
    },
}

impl SendError {
    pub fn from_cause(cause: String, unsent_body: Option<RequestBody>) -> Self {
        Self::Broken { cause, was_refused: false, unsent_body }
    }
}

/// Classifies a failed `response`, and applies the idle timeout to a pending one.
pub fn check_response(
    response: Poll<Result<Response<Incoming>, TrySendError<Request<RequestBody>>>>,
    timer: &mut IdleTimer,
    cx: &mut Context<'_>,
) -> Poll<Result<Response<Incoming>, SendError>> {
    let error = match response {
        Poll::Ready(Ok(response)) => return Poll::Ready(Ok(response)),
        Poll::Ready(Err(mut error)) => {
            let unsent_body = error.take_message().map(Request::into_body);
            let error = error.into_error();
            let remote_error = error
                .source()
                .and_then(|cause| cause.downcast_ref::<h2::Error>())
                .filter(|error| error.is_remote());
            // h2 reports a GOAWAY only to streams above its last stream id, which were not processed.
            let was_refused = remote_error.is_some_and(|error| {
                error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM)
            });
            SendError::Broken { cause: format_error_chain(&error), was_refused, unsent_body }
        }
        Poll::Pending => std::task::ready!(timer.poll_expired(cx).map(|()| SendError::Timeout)),
    };
    Poll::Ready(Err(timer.upload_error().map_or(error, SendError::Upload)))
}
