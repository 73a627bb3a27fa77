//! Runs a scenario, such as a backend crash, and counts the session state that it loses.

use std::net::Ipv4Addr;

use axum::BoxError;
use futures_util::future::try_join_all;

use super::deployment::Deployment;
use super::load_generator::{LoadGenerator, Shopper};
use super::results::ScenarioResult;

const NAT_ADDRESS: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 7);
const PAGE_VIEW_COUNT: usize = 4;
const PARALLEL_REQUEST_COUNT: usize = 6;
/// About 3.5 KB of attributes, which fit in a header but not in a cookie.
const LARGE_CART_ITEM_COUNT: usize = 180;
const LARGE_CART_COUNT: usize = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Scenario {
    SteadyTraffic,
    BackendKilled,
    BackendAdded,
    RollingRestart,
    AddressChange,
    SharedNat,
    ParallelRequests,
    GrowingCart,
    CookieReplay,
}

/// Each scenario with its name in the output, in declaration order.
pub const SCENARIOS: [(Scenario, &str); 9] = [
    (Scenario::SteadyTraffic, "steady traffic"),
    (Scenario::BackendKilled, "backend killed"),
    (Scenario::BackendAdded, "backend added"),
    (Scenario::RollingRestart, "rolling restart"),
    (Scenario::AddressChange, "address change"),
    (Scenario::SharedNat, "one NAT"),
    (Scenario::ParallelRequests, "parallel requests"),
    (Scenario::GrowingCart, "growing cart"),
    (Scenario::CookieReplay, "stolen cookie"),
];

/// Each shopper fills a cart and logs in, the scenario's action runs, and each shopper reads the session.
pub async fn run_scenario(
    scenario: Scenario,
    name: &'static str,
    load: &LoadGenerator,
    deployment: &mut Deployment,
) -> Result<ScenarioResult, BoxError> {
    if scenario == Scenario::SharedNat {
        load.shoppers.iter().for_each(|shopper| shopper.address.set(NAT_ADDRESS));
    }
    let create_session = async |shopper: &Shopper| {
        load.view_product(shopper).await?;
        load.add_to_cart(shopper, None).await?;
        load.submit_form(shopper, "/login", format!("user={}", shopper.name)).await?;
        load.add_to_cart(shopper, None).await?;
        Ok(shopper.added_count.get())
    };
    let initial_counts = load.map_shoppers(create_session).await?;
    run_action(scenario, load, deployment).await?;

    let mut result = ScenarioResult { name, shoppers: load.shoppers.len(), ..ScenarioResult::default() };
    let pages = load.map_shoppers(async |shopper| load.get_page(shopper, "/").await).await?;
    for ((shopper, page), initial_count) in load.shoppers.iter().zip(pages).zip(initial_counts) {
        result.logins_lost += usize::from(page.user.as_ref() != Some(&shopper.name));
        let item_count: i64 = page.cart.values().sum();
        if item_count < initial_count {
            result.carts_lost += 1;
        } else {
            result.updates_lost += (shopper.added_count.get() - item_count).max(0) as usize;
        }
    }
    let backend_count = deployment.count_running_backends();
    match scenario {
        Scenario::CookieReplay => result.replays_worked = replay_cookies(load, backend_count).await?,
        // The next scenario starts with the default backends.
        Scenario::BackendKilled => deployment.start_backend(0).await?,
        Scenario::BackendAdded => deployment.set_backend_count(backend_count - 1).await?,
        _ => {}
    }
    let stats = load.stats.borrow();
    let view_counts = stats.views_by_backend.values().map(|&count| count as f64);
    let max_share = view_counts.clone().fold(0.0, f64::max) / view_counts.sum::<f64>();
    result.load_skew = max_share * backend_count.max(stats.views_by_backend.len()) as f64;
    result.refused = stats.error_count;
    Ok(result)
}

async fn run_action(
    scenario: Scenario,
    load: &LoadGenerator,
    deployment: &mut Deployment,
) -> Result<(), BoxError> {
    let backend_count = deployment.count_running_backends();
    match scenario {
        Scenario::SteadyTraffic | Scenario::SharedNat => {
            for _ in 0..PAGE_VIEW_COUNT {
                load.map_shoppers(async |shopper| load.view_product(shopper).await).await?;
            }
        }
        Scenario::BackendKilled => deployment.kill_backend(0),
        Scenario::BackendAdded => deployment.set_backend_count(backend_count + 1).await?,
        Scenario::RollingRestart => {
            for index in 0..backend_count {
                deployment.kill_backend(index);
                deployment.wait_until_converged().await?;
                deployment.start_backend(index).await?;
            }
        }
        Scenario::AddressChange => load.shoppers.iter().for_each(Shopper::randomize_address),
        Scenario::ParallelRequests => {
            let add_in_parallel = async |shopper: &Shopper| {
                try_join_all((0..PARALLEL_REQUEST_COUNT).map(|_| load.add_to_cart(shopper, None))).await
            };
            load.map_shoppers(add_in_parallel).await?;
        }
        Scenario::GrowingCart => {
            for variant in 0..LARGE_CART_ITEM_COUNT {
                let shoppers = load.shoppers.iter().take(LARGE_CART_COUNT);
                try_join_all(shoppers.map(|shopper| load.add_to_cart(shopper, Some(variant)))).await?;
            }
        }
        Scenario::CookieReplay => {}
    }
    Ok(())
}

/// Logs each shopper out, and then sends the earlier cookies from the same address, once for each
/// backend. Returns the number of shoppers whose login was still accepted.
async fn replay_cookies(load: &LoadGenerator, backend_count: usize) -> Result<usize, BoxError> {
    let mut accepted_count = 0;
    for shopper in &load.shoppers {
        let stolen_cookies = shopper.cookies.borrow().clone();
        load.submit_form(shopper, "/logout", String::new()).await?;
        for _ in 0..backend_count {
            shopper.cookies.replace(stolen_cookies.clone());
            if load.get_page(shopper, "/").await?.user.is_some() {
                accepted_count += 1;
                break;
            }
        }
    }
    Ok(accepted_count)
}
