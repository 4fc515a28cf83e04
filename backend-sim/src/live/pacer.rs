//! The thread that moves a live fabric on while nobody calls it, and runs its senders.

use std::sync::PoisonError;
use std::time::Duration;

use ib2roce_core::{PerSide, Side, Time};

use super::{Live, Shared, State};
use crate::world::{Instant, World};

/// The least sleep. Each round sends what has come due since the last, as one burst.
pub(super) const TICK: Duration = Duration::from_millis(4);
/// The longest that a round sends for, which leaves the bridge most of a CPU that they share.
const LONGEST_ROUND: Duration = Duration::from_micros(1500);
/// Packets that are later than this are shed, as after the process was stopped.
const MAX_LAG: Duration = Duration::from_millis(50);
/// Packets sent under one hold of the locks, and heartbeats in one round, on each network.
const CHUNK: u32 = 32;
const MAX_HEARTBEATS: usize = 128;
/// How often the groups are looked at: while they change, and otherwise.
const FOLLOW_SOON: Duration = Duration::from_millis(20);
const FOLLOW_LATER: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Pacer {
    last_round: Instant,
    /// The data packets that each sender is behind, and the rate at which that has been growing.
    owed: PerSide<f64>,
    rates: PerSide<f64>,
    last_follow: Instant,
    next_follow: Instant,
    next_heartbeat: Instant,
}

pub(super) fn run(shared: &Shared, expired: impl FnOnce()) {
    let mut pacer = Pacer::default();
    let end = Instant::from(Time::ZERO + Live::LONGEST);
    while shared.wall_clock() < end {
        shared.sync(|state, world| pacer.begin_round(state, world));
        let deadline = shared.wall_clock() + LONGEST_ROUND;
        while shared.sync(|state, world| pacer.send_chunk(state, world) && world.now < deadline) {}
        std::thread::sleep(TICK);

        let mut state = shared.state();
        state.pacer_due = pacer.next_round(&state).min(shared.fabric.world().quiet_until);
        while !state.stopped && shared.wall_clock() < state.pacer_due.min(end) {
            let left = state.pacer_due.since(shared.wall_clock());
            let woken = shared.changed.wait_timeout(state, left);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        if state.stopped {
            return;
        }
    }
    expired();
}

impl Pacer {
    fn begin_round(&mut self, state: &mut State, world: &mut World) {
        let now = world.now;
        let elapsed = now.since(std::mem::replace(&mut self.last_round, now)).as_secs_f64();
        if std::mem::take(&mut state.stale) {
            self.next_follow = self.next_follow.min(self.last_follow + FOLLOW_SOON);
        }
        if self.next_follow <= now {
            world.remove_unused_groups();
            let starting = state.publishers.0.each_mut().map(|it| it.follow(world)).contains(&true);
            self.next_follow = now + if starting { FOLLOW_SOON } else { FOLLOW_LATER };
            (self.last_follow, self.next_heartbeat) = (now, now);
        }
        let rate = state.traffic.per_second.max(0.0);
        if rate == 0.0 {
            self.next_heartbeat = Instant::NEVER;
        } else if self.next_heartbeat <= now {
            let [ib, roce] =
                state.publishers.0.each_mut().map(|it| it.send_heartbeats(world, MAX_HEARTBEATS));
            self.next_heartbeat = ib.min(roce);
        }
        for side in Side::BOTH {
            let owed = self.owed[side] + self.rates[side] * elapsed;
            let changed = self.rates[side] != rate;
            self.rates[side] = if state.publishers[side].is_idle() { 0.0 } else { rate };
            let most =
                if self.rates[side] == 0.0 { 0.0 } else { 2.0 + rate * MAX_LAG.as_secs_f64() };
            self.owed[side] = owed.min(most);
            if !changed {
                let shed = (owed - self.owed[side]) as u64;
                state.totals.shed = state.totals.shed.saturating_add(shed);
            }
        }
    }

    /// Returns whether more packets are due.
    fn send_chunk(&mut self, state: &mut State, world: &mut World) -> bool {
        for side in Side::BOTH {
            let count = CHUNK.min(self.owed[side] as u32);
            (0..count).for_each(|_| state.publishers[side].send_data(world, state.traffic.size));
            self.owed[side] -= f64::from(count);
            state.totals.sent += u64::from(count);
        }
        self.owed.0.iter().any(|&owed| owed >= 1.0)
    }

    fn next_round(&self, state: &State) -> Instant {
        let next_packet = |side| {
            let wait = (1.0 - self.owed[side]).max(0.0) / self.rates[side];
            Duration::try_from_secs_f64(wait).map_or(Instant::NEVER, |wait| self.last_round + wait)
        };
        let follow = if state.stale { self.last_round } else { self.next_follow };
        follow.min(self.next_heartbeat).min(next_packet(Side::Ib)).min(next_packet(Side::Roce))
    }
}
