//! Host and service names, for a program that must not wait for a name server once it runs.
//!
//! The thread that reads a command also renews the failover lease and feeds the watchdog.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use ib2roce_core::Config;

/// What one command may spend on names.
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(100);

/// Lookups that are left to finish by themselves.
const MAX_ABANDONED: usize = 8;

pub(crate) struct Names<T> {
    look_up: fn(&str) -> Option<T>,
    /// The last answer for each name. Each lookup under way holds a reference.
    known: Arc<Mutex<HashMap<String, T>>>,
    /// When the current command's lookups time out. At start-up there is no limit.
    deadline: Mutex<Option<Instant>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<T: Copy + Send + 'static> Names<T> {
    pub(crate) fn new(look_up: fn(&str) -> Option<T>) -> Self {
        Names { look_up, known: Arc::default(), deadline: Mutex::default() }
    }

    pub(crate) fn hurry(&self) {
        *lock(&self.deadline) = Some(Instant::now() + LOOKUP_TIMEOUT);
    }

    /// What the name server says in time, or else what it said last. An answer that comes too late
    /// is there for the next command.
    pub(crate) fn find(&self, name: &str) -> Option<T> {
        let known = self.known.clone();
        let owned = name.to_owned();
        let look_up = self.look_up;
        let ask = move || {
            let address = look_up(&owned)?;
            let mut known = lock(&known);
            if known.len() < 2 * Config::MAX_GROUPS || known.contains_key(&owned) {
                known.insert(owned, address);
            }
            Some(address)
        };
        let Some(deadline) = *lock(&self.deadline) else { return ask() };
        let last = || lock(&self.known).get(name).copied();
        // Known names leave half the time to new ones, which have nothing to fall back on.
        let spared = if last().is_some() { LOOKUP_TIMEOUT / 2 } else { Duration::ZERO };
        let left = deadline.saturating_duration_since(Instant::now() + spared);
        if left.is_zero() && last().is_some() || Arc::strong_count(&self.known) > MAX_ABANDONED + 1
        {
            return last();
        }
        let (tell, answer) = mpsc::channel();
        // Without a thread, the channel closes at once.
        _ = std::thread::Builder::new().spawn(move || tell.send(ask()));
        answer.recv_timeout(left).ok().flatten().or_else(last)
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;
    use std::sync::RwLock;

    use super::*;

    /// The name server answers only while this is not locked for writing.
    static SERVER: RwLock<u8> = RwLock::new(1);

    #[test]
    fn a_silent_name_server_costs_a_command_its_timeout_and_no_known_name() {
        let names = Names::new(|_| Some(Ipv4Addr::new(239, 0, 0, *SERVER.read().unwrap())));
        let [first, second] = [1, 2].map(|last| Some(Ipv4Addr::new(239, 0, 0, last)));
        assert_eq!(names.find("prices"), first);

        let mut silent = SERVER.write().unwrap();
        names.hurry();
        assert_eq!(names.find("prices"), first);
        assert!((0..100).all(|_| names.find("orders").is_none()));
        assert!(Arc::strong_count(&names.known) <= MAX_ABANDONED + 1);

        *silent = 2;
        drop(silent);
        while Arc::strong_count(&names.known) > 1 {
            std::thread::yield_now();
        }
        assert_eq!([names.find("prices"), names.find("orders")], [second; 2]);
    }
}
