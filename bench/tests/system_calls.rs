//! A busy worker makes no system call while it forwards: the kernel would kill its thread.

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use ib2roce_bench::{Null, groups};
use ib2roce_core::{Config, PollMode, Side};
use ib2roce_host::Clock;

/// Runs `work` on a thread that dies at its first system call. Returns whether it got to its end.
fn survives(work: impl FnOnce() + Send + 'static) -> bool {
    let shared = &*Box::leak(Box::new((AtomicI32::new(0), AtomicBool::new(false))));
    let (id, finished) = shared;
    std::thread::spawn(move || {
        let code = (libc::BPF_RET | libc::BPF_K) as u16;
        let mut kill = libc::sock_filter { code, jt: 0, jf: 0, k: libc::SECCOMP_RET_KILL_THREAD };
        let program = libc::sock_fprog { len: 1, filter: &mut kill };
        // SAFETY: the calls take integers and a program that outlives them, and bind this thread alone.
        let thread = unsafe {
            let thread = libc::gettid();
            assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
            assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
            thread
        };
        id.store(thread, SeqCst);
        work();
        finished.store(true, SeqCst);
        // It ends here, holding no lock.
        std::thread::yield_now();
    });
    let deadline = Instant::now() + Duration::from_secs(120);
    let is_alive = |id| id == 0 || std::fs::exists(format!("/proc/self/task/{id}")).unwrap();
    while is_alive(shared.0.load(SeqCst)) {
        assert!(Instant::now() < deadline, "the thread neither finished nor died");
        std::thread::sleep(Duration::from_millis(10));
    }
    shared.1.load(SeqCst)
}

#[test]
fn a_busy_worker_forwards_meters_and_records_without_a_system_call() {
    assert!(!survives(std::thread::yield_now), "the filter lets a system call through");

    let mut config = Config::default();
    (config.groups, config.poll, config.timeline) = (groups(200), PollMode::Busy, true);
    let (backend, flowing) = Null::new(&config.groups, 1024);
    let mut bridge = backend.bridge(&config);
    // Leaked, so that the thread frees nothing.
    let (worker, clock) = (Box::leak(Box::new(bridge.workers.remove(0))), Clock::start());
    let flowing = Box::leak(Box::new(flowing));
    assert!(survives(move || {
        for step in 0..8000 {
            flowing.store(step % 2000 < 1000, SeqCst);
            _ = worker.step(clock.now());
        }
    }));
    let stats = bridge.control.stats();
    assert!(stats.direction(Side::Ib).forwarded() > 1_000_000);
    assert!(stats.pgm(Side::Ib).odata > 1_000_000, "payloads are inspected");
    assert!(stats.workers()[0].meter.read().turns.count() >= 7999);
    bridge.control.collect_history();
    assert!(bridge.control.poll_timeline().is_some());
}
