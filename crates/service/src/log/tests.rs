use std::io;
use std::os::unix::net::UnixDatagram;

use tracing::{debug, error, info, warn};

use super::*;

fn line(text: &str) -> Line {
    Line::new(Level::WARN, text.to_owned())
}

/// What the log is given while `count` lines are taken from the queue.
fn take(queue: &Queue, count: usize) -> Vec<String> {
    let mut seen = Vec::new();
    for _ in 0..count {
        queue.write_next(|line| {
            seen.push(format!("{} {}", line.priority, line.text));
            Ok(())
        });
    }
    seen
}

#[test]
fn the_threshold_changes_at_run_time() {
    let level = LogLevel::new(6);
    let queue = Arc::new(Queue::new(MAX_QUEUED_BYTES));
    tracing::subscriber::with_default(Collector(level.clone(), queue.clone()), || {
        for threshold in [6, 0, 4, 200] {
            level.set(threshold);
            debug!("d");
            info!(group = 1, "i");
            warn!("w");
            error!("e");
        }
    });
    let expected = "6 i group=1,4 w,3 e,3 e,4 w,3 e,7 d,6 i group=1,4 w,3 e";
    assert_eq!(take(&queue, 10).join(","), expected);
    assert_eq!(level.get(), 7);
}

#[test]
fn a_line_cannot_forge_another_or_steer_the_terminal() {
    assert_eq!(one_line("a\nb\x1b[2J\u{9b}é\0\n", 99), "a\\nb\\u{1b}[2J\\u{9b}é\\u{0}");
    assert_eq!(one_line("ééééé", 3), "éé...");
}

#[test]
fn a_full_queue_counts_what_it_drops_and_says_so_once() {
    let queue = Queue::new(2 * (size_of::<Line>() + 1));
    ["a", "b", "c", "d", "e"].into_iter().for_each(|text| queue.push(line(text)));
    queue.flush(Duration::from_millis(1));
    let notice = "4 3 log lines were lost while the log was blocked or gone";
    assert_eq!(take(&queue, 2), ["4 a", "4 b", notice]);
    queue.push(line("f"));
    assert_eq!((take(&queue, 1), queue.dropped()), (vec!["4 f".to_owned()], 3));
}

#[test]
fn a_log_that_comes_back_is_told_what_it_missed() {
    let queue = Queue::new(MAX_QUEUED_BYTES);
    queue.push(line("a"));
    queue.write_next(|_| Err(io::ErrorKind::BrokenPipe.into()));
    queue.push(line("b"));
    assert!(take(&queue, 1)[1].starts_with("4 1 log lines were lost"));
}

#[test]
fn syslog_and_the_journal_get_their_formats() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("log");
    let syslog = Sink::Syslog(UnixDatagram::unbound().unwrap(), path.clone());
    assert!(syslog.write(&line("early")).is_err());
    let daemon = UnixDatagram::bind(&path).unwrap();
    let next = |sink: &Sink| {
        let mut buffer = [0; 256];
        sink.write(&line("100%s")).unwrap();
        let length = daemon.recv(&mut buffer).unwrap();
        String::from_utf8(buffer[..length].to_vec()).unwrap()
    };
    let message = next(&syslog);
    assert_eq!(&message[..4], "<28>");
    assert_eq!(message[19..], format!(" ib2roce[{}]: 100%s", std::process::id()));
    assert_eq!(
        next(&Sink::Journal(UnixDatagram::unbound().unwrap(), path)),
        "PRIORITY=4\nSYSLOG_FACILITY=3\nSYSLOG_IDENTIFIER=ib2roce\nMESSAGE=100%s\n"
    );
}
