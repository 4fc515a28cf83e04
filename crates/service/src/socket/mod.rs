//! The control socket: a client sends one line, and the server replies and closes.
//!
//! That is the C tool's protocol. Ours adds two words that may come before the command:
//! `--status` puts a line `ok` or `error` before the reply, and `--json` asks for JSON.

mod client;
mod connection;
mod listener;
mod server;

pub use self::client::{ask, send_plain};
pub use self::server::{Limits, Server};

/// The socket of the C daemon and `bcom`.
pub const DEFAULT_SOCKET: &str = "/run/ib2roce.sock";
/// The socket of the C tool's unit and manual, which is served along with [`DEFAULT_SOCKET`].
pub const SECOND_SOCKET: &str = "/run/ib2roce-unix.sock";
/// The most bytes in a request's line.
pub const MAX_REQUEST: usize = 64 << 10;

const STATUS: &str = "--status ";
const JSON: &str = "--json ";
const OK: &str = "ok\n";
const ERROR: &str = "error\n";

/// A client's command.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// The command as sent, without its line end. It may be empty or hold control characters.
    pub line: String,
    /// The client wants JSON.
    pub json: bool,
}

/// The answer to a command.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    /// The command succeeded.
    pub ok: bool,
    /// The text or JSON. Unless it is empty, it is sent with a final newline.
    pub body: String,
}

impl Reply {
    /// A success.
    pub fn ok(body: impl Into<String>) -> Reply {
        Reply { ok: true, body: body.into() }
    }

    /// A failure: `text`, or `{"error": text}` if `json`.
    pub fn error(text: &str, json: bool) -> Reply {
        let body =
            if json { serde_json::json!({ "error": text }).to_string() } else { text.to_owned() };
        Reply { ok: false, body }
    }
}

/// The form of reply that a request asks for.
#[derive(Clone, Copy, Default)]
struct Form {
    status: bool,
    json: bool,
}

impl Form {
    /// Splits a request, or the start of one, into its form and its command.
    fn split(mut request: &[u8]) -> (Form, &[u8]) {
        let mut form = Form::default();
        loop {
            if let Some(rest) = request.strip_prefix(STATUS.as_bytes()) {
                (form.status, request) = (true, rest);
            } else if let Some(rest) = request.strip_prefix(JSON.as_bytes()) {
                (form.json, request) = (true, rest);
            } else {
                return (form, request);
            }
        }
    }

    fn encode(self, Reply { ok, mut body }: Reply) -> Vec<u8> {
        if !body.is_empty() && !body.ends_with('\n') {
            body.push('\n');
        }
        if self.status {
            body.insert_str(0, if ok { OK } else { ERROR });
        }
        // The limit on buffered replies counts lengths.
        body.shrink_to_fit();
        body.into_bytes()
    }
}
