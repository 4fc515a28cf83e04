//! Serves a bridge's counters to Prometheus, and its health to whoever asks.
//!
//! The control thread calls [`Exporter::step`], which publishes its state once a second. One
//! other thread answers all clients from that and from the counters, which any thread may read. So
//! a scrape waits for neither the control thread nor a worker, and neither waits for it.

#![forbid(unsafe_code)]

mod http;
mod latency;
mod page;
mod series;
mod silence;
mod state;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Control, Time};

use http::Response;
use state::{Published, Snapshot, Trends};

/// The time between snapshots.
const PERIOD: Duration = Duration::from_secs(1);

/// Scrapes this close together share one page, so that many cost no more than a few.
const PAGE_CACHE_TIME: Duration = Duration::from_millis(100);

/// The control thread's end of the metrics. Dropping it closes the port.
#[derive(Debug)]
pub struct Exporter {
    state: Arc<Mutex<Published>>,
    trends: Trends,
    next_snapshot: Time,
    _server: http::Server,
}

impl Exporter {
    /// Answers on `listener` from a new thread, which inherits this one's signal mask and CPUs.
    ///
    /// At most `groups` groups have series of their own.
    pub fn start<V: Verbs>(
        listener: TcpListener,
        control: &mut Control<V>,
        groups: usize,
        now: Time,
    ) -> io::Result<Exporter> {
        let mut trends = Trends::default();
        let snapshot = Arc::new(Snapshot::take(control, groups, &mut trends, now));
        let state = Arc::new(Mutex::new(Published::new(control, snapshot, now)));
        let started_at = SystemTime::now() - now.since(Time::ZERO);
        let mut handler = Handler { state: state.clone(), started_at, page: None };
        let server = http::Server::start(listener, move |path| handler.answer(path))?;
        Ok(Exporter { state, trends, next_snapshot: now + PERIOD, _server: server })
    }

    /// Call it after each step of `control`, and before [`Control::poll_wake`]. Returns when it
    /// must be called again.
    pub fn step<V: Verbs>(&mut self, control: &mut Control<V>, groups: usize, now: Time) -> Time {
        let snapshot = (now >= self.next_snapshot).then(|| {
            self.next_snapshot = now + PERIOD;
            Arc::new(Snapshot::take(control, groups, &mut self.trends, now))
        });
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        *state = Published::new(control, snapshot.unwrap_or_else(|| state.snapshot.clone()), now);
        self.next_snapshot
    }
}

/// Opens the port, with an error that says what to do about it.
pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    TcpListener::bind(address).map_err(|error| {
        let remedy = match error.kind() {
            io::ErrorKind::AddrInUse => "End the program that has that port, or give another",
            io::ErrorKind::PermissionDenied => "Give a port above 1023",
            _ => "Give one of this host's addresses",
        };
        let text = format!("cannot serve metrics on {address}: {error}. {remedy} to --metrics");
        io::Error::new(error.kind(), text)
    })
}

/// The serving thread's end.
struct Handler {
    state: Arc<Mutex<Published>>,
    started_at: SystemTime,
    /// The last page, and until when it is good.
    page: Option<(Instant, Response)>,
}

impl Handler {
    fn answer(&mut self, path: &str) -> Response {
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner).clone();
        match path {
            "/metrics" => self.metrics(&state),
            "/healthz" => {
                let (healthy, text) = state.health(state.now());
                Response::text(if healthy { "200 OK" } else { "503 Service Unavailable" }, text)
            }
            "/" => Response::text("200 OK", "ib2roce serves /metrics and /healthz\n"),
            _ => Response::text("404 Not Found", "There are only /metrics and /healthz\n"),
        }
    }

    fn metrics(&mut self, state: &Published) -> Response {
        let began = Instant::now();
        if let Some((_, page)) = self.page.as_ref().filter(|(until, _)| began < *until) {
            return page.clone();
        }
        let text = series::write(state, self.started_at, state.now());
        let page = Response::new("200 OK", "text/plain; version=0.0.4; charset=utf-8", text);
        // However large the page, making it takes a fifth of this thread's time at most.
        self.page = Some((Instant::now() + PAGE_CACHE_TIME.max(4 * began.elapsed()), page.clone()));
        page
    }
}
