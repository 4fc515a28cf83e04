//! Serves a bridge's counters to Prometheus, and its health to whoever asks.
//!
//! The control thread calls [`Exporter::step`], which posts what only it knows once a second. One
//! other thread answers all clients from that and from the counters, which any thread may read. So
//! a scrape waits for neither the control thread nor a worker, and neither waits for it.

#![forbid(unsafe_code)]

mod board;
mod http;
mod page;
mod series;
mod silence;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Control, Time};

use board::{Board, Survey};
use http::Response;
use silence::Silence;

/// The time between surveys.
const PERIOD: Duration = Duration::from_secs(1);

/// Scrapes this close together share one page, so that many cost no more than a few.
const PAGE_CACHE_TIME: Duration = Duration::from_millis(100);

/// The control thread's end of the metrics. Dropping it closes the port.
#[derive(Debug)]
pub struct Exporter {
    board: Arc<Mutex<Board>>,
    silence: Silence,
    next_survey: Time,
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
        let mut silence = Silence::default();
        let survey = Arc::new(Survey::take(control, groups, &mut silence, now));
        let board = Arc::new(Mutex::new(Board::new(control, survey, now)));
        let started_at = SystemTime::now() - now.since(Time::ZERO);
        let mut handler = Handler { board: board.clone(), started_at, page: None };
        let server = http::Server::start(listener, move |path| handler.answer(path))?;
        Ok(Exporter { board, silence, next_survey: now + PERIOD, _server: server })
    }

    /// Call it after each step of `control`, and before [`Control::poll_wake`]. Returns when it
    /// must be called again.
    pub fn step<V: Verbs>(&mut self, control: &mut Control<V>, groups: usize, now: Time) -> Time {
        let survey = (now >= self.next_survey).then(|| {
            self.next_survey = now + PERIOD;
            Arc::new(Survey::take(control, groups, &mut self.silence, now))
        });
        let mut board = self.board.lock().unwrap_or_else(PoisonError::into_inner);
        *board = Board::new(control, survey.unwrap_or_else(|| board.survey.clone()), now);
        self.next_survey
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
    board: Arc<Mutex<Board>>,
    started_at: SystemTime,
    /// The last page, and until when it is good.
    page: Option<(Instant, Response)>,
}

impl Handler {
    fn answer(&mut self, path: &str) -> Response {
        let board = self.board.lock().unwrap_or_else(PoisonError::into_inner).clone();
        match path {
            "/metrics" => self.metrics(&board),
            "/healthz" => {
                let (healthy, text) = board.health(board.now());
                Response::text(if healthy { "200 OK" } else { "503 Service Unavailable" }, text)
            }
            "/" => Response::text("200 OK", "ib2roce serves /metrics and /healthz\n"),
            _ => Response::text("404 Not Found", "There are only /metrics and /healthz\n"),
        }
    }

    fn metrics(&mut self, board: &Board) -> Response {
        let began = Instant::now();
        if let Some((_, page)) = self.page.as_ref().filter(|(until, _)| began < *until) {
            return page.clone();
        }
        let text = series::write(board, self.started_at, board.now());
        let page = Response::new("200 OK", "text/plain; version=0.0.4; charset=utf-8", text);
        // However large the page, making it takes a fifth of this thread's time at most.
        self.page = Some((Instant::now() + PAGE_CACHE_TIME.max(4 * began.elapsed()), page.clone()));
        page
    }
}
