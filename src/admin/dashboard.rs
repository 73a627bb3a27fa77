//! The dashboard. These files hold no data: the page asks for the admin token and calls the API.

use axum::Router;
use axum::response::Redirect;
use axum::routing::get;
use http::header;

const SECURITY_POLICY: &str = "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'";

pub fn build_router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let serve_file = |content_type: &'static str, content: &'static str| {
        get(move || async move {
            (
                [(header::CONTENT_TYPE, content_type), (header::CONTENT_SECURITY_POLICY, SECURITY_POLICY)],
                content,
            )
        })
    };
    Router::new()
        .route("/", serve_file("text/html; charset=utf-8", include_str!("dashboard/index.html")))
        .route("/dashboard", get(async || Redirect::to("./")))
        .route("/dashboard.js", serve_file("text/javascript", include_str!("dashboard/dashboard.js")))
        .route("/actions.js", serve_file("text/javascript", include_str!("dashboard/actions.js")))
        .route("/dashboard.css", serve_file("text/css", include_str!("dashboard/dashboard.css")))
}
