//! The control socket: a client sends one line, and the server replies and closes.
//!
//! That is the C tool's protocol. Ours adds three words that may come before the command:
//! `--status` puts a line `ok` or `error` before the reply, `--length` is the same with the reply's
//! length in bytes on that line, and `--json` asks for JSON.

mod client;
mod connection;
mod listener;
mod server;

pub use self::client::{ask, send_plain};
pub use self::server::{ClientId, Limits, Server};

/// The socket of the C daemon and `bcom`.
pub const DEFAULT_SOCKET: &str = "/run/ib2roce.sock";
/// The socket of the C tool's unit and manual, which is served along with [`DEFAULT_SOCKET`].
pub const SECOND_SOCKET: &str = "/run/ib2roce-unix.sock";
/// The most bytes in a request's line.
pub const MAX_REQUEST: usize = 64 << 10;

const STATUS: &str = "--status ";
const JSON: &str = "--json ";
const LENGTH: &str = "--length ";
const OK: &str = "ok";
const ERROR: &str = "error";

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
#[derive(Clone, Copy, Debug, Default)]
struct Form {
    status: bool,
    length: bool,
    json: bool,
}

impl Form {
    /// Splits a request, or the start of one, into its form and its command.
    fn split(mut request: &[u8]) -> (Form, &[u8]) {
        let mut form = Form::default();
        loop {
            let words =
                [(STATUS, &mut form.status), (LENGTH, &mut form.length), (JSON, &mut form.json)];
            let found = words.into_iter().find(|(word, _)| request.starts_with(word.as_bytes()));
            let Some((word, asked)) = found else { return (form, request) };
            *asked = true;
            request = &request[word.len()..];
        }
    }

    fn encode(self, Reply { ok, mut body }: Reply) -> Vec<u8> {
        if !body.is_empty() && !body.ends_with('\n') {
            body.push('\n');
        }
        let status = if ok { OK } else { ERROR };
        if self.length {
            body.insert_str(0, &format!("{status} {}\n", body.len()));
        } else if self.status {
            body.insert_str(0, &format!("{status}\n"));
        }
        // The limit on buffered replies counts lengths.
        body.shrink_to_fit();
        body.into_bytes()
    }
}
